#pragma once

#include <bitset>
#include <vector>

#include "model.h"
#include "pool.h"

namespace kvchat {

// Contexts that take turns may share one, as two pools would spin against each other.
struct ThreadPool {
  explicit ThreadPool(int size);
  ~ThreadPool();
  ggml_threadpool_t ggml;
  std::mutex inUse;
  std::atomic<int> waiting{0};  // For `inUse`, which a long task then gives up for a while.
};

struct Context {
  static constexpr const char* kName = "Context";
  static constexpr int kMaxSequences = 256;

  Context(Napi::Env env, std::shared_ptr<Model> model)
      : model(std::move(model)), lane(env, this->model->log) {}
  ~Context() { free(); }
  void free();
  // Runs a batch in its turn on the threads, and returns llama.cpp's status.
  int32_t compute(const std::function<int32_t()>& batch);

  llama_memory_t memory() const { return llama_get_memory(llama); }
  llama_seq_id sequence(Napi::Value value) const {
    return integer(value, "sequence", 0, llama_n_seq_max(llama) - 1);
  }

  const std::shared_ptr<Model> model;
  llama_context* llama = nullptr;
  llama_batch_ext* batch = nullptr;
  Pool pool;
  std::shared_ptr<ThreadPool> threads;
  int32_t maxOutputs = 0;
  bool embeds = false;
  bool ranks = false;
  bool canShift = false;

  bool busy = false;
  std::atomic<bool> interrupted{false};
  std::vector<int32_t> outputs;         // Batch indices of the last decode's rows of logits.
  std::bitset<kMaxSequences> shifting;  // Sequences whose keys the next decode will rotate.
  Lane lane;
};

llama_context_params readContextParams(Napi::Object options);

}  // namespace kvchat
