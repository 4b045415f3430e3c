#pragma once

// What the threads of one node share: pieces of ggml's work buffer, and a queue of units of work.

#include <atomic>
#include <new>

#include "lanes.h"

namespace {

constexpr size_t kCacheLine = 64;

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

// Each thread owns a run of consecutive units, so that it reads memory in order. When it is through them it
// takes from the others' runs, so slow cores and uneven units delay nobody by more than one unit.
class WorkQueue {
 public:
  WorkQueue(WorkBuffer& buffer, int threads) : runs_(buffer.take<Run>(threads)), threads_(threads) {}

  static int64_t firstUnit(int64_t units, int thread, int threads) { return units * thread / threads; }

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
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t unit = run.next.fetch_add(1, std::memory_order_relaxed);
        if (unit < run.end) visit(unit);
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
