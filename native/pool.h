#pragma once

#include <llama.h>

#include <vector>

namespace kvchat {

// The part of a context's KV cache that lies in the CPU's memory. It takes room only for the cells in use.
class Pool {
 public:
  static void install();

  // Makes a context, and notes which of its tensors hold cells.
  llama_context* open(llama_model* model, const llama_context_params& params);
  // Says that about this many cells will be in use. llama.cpp fills the lowest ones first.
  void expect(size_t cells);
  // Gives back the room of the cells that no sequence holds.
  void trim(llama_memory_t memory);

 private:
  std::vector<ggml_tensor*> tensors_;  // Each has one row for each cell.
};

}  // namespace kvchat
