#pragma once

// The entry points that vendor/patches/attention.patch calls from ggml-cpu.

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_compute_params;
struct ggml_tensor;

// Bytes of ggml's work buffer that kvchat_attention needs for this FLASH_ATTN_EXT node.
size_t kvchat_attention_work_size(const struct ggml_tensor* node, int threads);

// Called by every thread. False, for all of them, leaves the node to ggml's own kernel.
bool kvchat_attention(const struct ggml_compute_params* params, struct ggml_tensor* node);

#ifdef __cplusplus
}
#endif
