#pragma once

#include <cstddef>

struct ggml_compute_params;
struct ggml_tensor;

namespace kvchat {

// Our way to compute one of ggml's operations.
// No kernel may have a global that needs code to initialise it: ggml loads every CPU variant before it asks
// which ones the processor can run.
struct Kernel {
  // False leaves the node to ggml's own kernel.
  bool (*takes)(const ggml_tensor* node);
  // The part of ggml's work buffer that `compute` needs; null for none.
  size_t (*workBytes)(const ggml_tensor* node, int threads);
  // Every thread calls it.
  void (*compute)(const ggml_compute_params* params, ggml_tensor* node);
};

extern const Kernel kAttention, kProduct, kPackedRows, kDeltaNet, kConvolution, kRowScaling, kGatedGelu;

}  // namespace kvchat
