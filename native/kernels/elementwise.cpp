// Two small operations that ggml does a float at a time. Left to ggml, each takes about a tenth of a turn
// on the models that use it.

#include "lanes.h"

#ifdef KVCHAT_HAS_LANES

#include "kernel.h"
#include "work.h"

namespace {

bool isPlain(const ggml_tensor* tensor) {
  return tensor && tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor);
}

bool hasPlainRows(const ggml_tensor* node) {
  return isPlain(node) && isPlain(node->src[0]) && isPlain(node->src[1]) && node->ne[0] % kLanes == 0 &&
         ggml_nrows(node->src[1]) == ggml_nrows(node);
}

// Each row times a number of its own, as when the results of experts are weighed.
bool takesRowScaling(const ggml_tensor* node) { return hasPlainRows(node) && node->src[1]->ne[0] == 1; }

void scaleRows(const ggml_compute_params* params, ggml_tensor* node) {
  const float *in = (const float*)node->src[0]->data, *factors = (const float*)node->src[1]->data;
  float* const out = (float*)node->data;
  forOwnShare(params, ggml_nrows(node), [=, size = node->ne[0]](int64_t row) {
    const Vec factor = splat(factors[row]);
    for (int64_t i = row * size; i < (row + 1) * size; i += kLanes) store(out + i, mul(load(in + i), factor));
  });
}

// GELU of one tensor times another, as in Gemma's feed-forward layers.
bool takesGatedGelu(const ggml_tensor* node) {
  return ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU && hasPlainRows(node);
}

void gatedGelu(const ggml_compute_params* params, ggml_tensor* node) {
  const float *in = (const float*)node->src[0]->data, *gates = (const float*)node->src[1]->data;
  float* const out = (float*)node->data;
  forOwnShare(params, ggml_nelements(node) / kLanes, [=](int64_t vector) {
    const Vec x = load(in + vector * kLanes);
    const Vec inner = mul(x, mulAdd(splat(SQRT_2_OVER_PI), mul(x, x), splat(SQRT_2_OVER_PI * GELU_COEF_A)));
    const Vec gelu = mul(x, add(splat(0.5f), softCap(inner, 0.5f)));
    store(out + vector * kLanes, mul(gelu, load(gates + vector * kLanes)));
  });
}

}  // namespace

const kvchat::Kernel kvchat::kRowScaling = {takesRowScaling, nullptr, scaleRows};
const kvchat::Kernel kvchat::kGatedGelu = {takesGatedGelu, nullptr, gatedGelu};

#endif
