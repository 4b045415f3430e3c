#pragma once

// What the threads of one node share: pieces of ggml's work buffer, and a queue of units of work.

#include <algorithm>
#include <atomic>
#include <new>

#include "lanes.h"

namespace {

// Hands out aligned pieces of the work buffer. Made without one, it only adds up their sizes.
class WorkBuffer {
 public:
  explicit WorkBuffer(void* memory = nullptr) : start_(GGML_PAD((uintptr_t)memory, kCacheLine)) {}

  template <typename T>
  T* take(size_t count) {
    const uintptr_t piece = start_ + used_;
    used_ += GGML_PAD(count * sizeof(T), kCacheLine);
    return (T*)piece;
  }

  size_t bytes() const { return used_ + kCacheLine; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

constexpr int64_t firstUnit(int64_t units, int thread, int threads) { return units * thread / threads; }

// For work so short that a queue would cost more than it saves: an equal share for each thread.
template <typename Visit>
KVCHAT_INLINE void forOwnShare(const ggml_compute_params* params, int64_t units, Visit visit) {
  const int64_t end = firstUnit(units, params->ith + 1, params->nth);
  for (int64_t unit = firstUnit(units, params->ith, params->nth); unit < end; ++unit) visit(unit);
}

// Each thread owns a run of consecutive units, so that it reads memory in order. When it is through them it
// takes from the others' runs, so slow cores and uneven units keep nobody waiting.
class WorkQueue {
 public:
  WorkQueue(WorkBuffer& buffer, int threads) : runs_(buffer.take<Run>(threads)), threads_(threads) {}

  // One thread calls this, and a barrier must follow it.
  void fill(int64_t units) const {
    for (int thread = 0; thread < threads_; ++thread) {
      new (runs_ + thread) Run{{firstUnit(units, thread, threads_)}, firstUnit(units, thread + 1, threads_)};
    }
  }

  template <typename Visit>
  void drain(int thread, Visit visit) const {
    for (int turn = 0; turn < threads_; ++turn) {
      Run& run = runs_[(thread + turn) % threads_];
      for (int64_t left; (left = run.end - run.next.load(std::memory_order_relaxed)) > 0;) {
        // Claiming stalls the core, so it claims several units, but fewer as the end comes near.
        const int64_t count = divideUp(left, 4), first = run.next.fetch_add(count, std::memory_order_relaxed);
        for (int64_t unit = first; unit < std::min(first + count, run.end); ++unit) visit(unit);
      }
    }
  }

 private:
  struct alignas(kCacheLine) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Run* runs_;
  int threads_;
};

}  // namespace
