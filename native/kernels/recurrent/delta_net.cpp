// The gated delta rule, which is the recurrent layer of Qwen3.5 and its kin. For each token and head:
//
//   state = e^gate × state;   state += key ⊗ beta × (value - key · state);   output = query · state
//
// The state's columns do not depend on each other, so they lie along the vector lanes. A strip of them stays
// in the nearest cache for all tokens, and each token takes one pass over it where ggml takes four.

#include "../lanes.h"

#ifdef KVCHAT_HAS_LANES

#include "../kernel.h"
#include "../work.h"

namespace {

constexpr int kStripVectors = 2, kStripColumns = kStripVectors * kLanes;
constexpr int kMaxSize = 256;

enum Source { kQuery, kKey, kValue, kGate, kBeta, kState };

void storeStrip(const Vec (*state)[kMaxSize], int64_t size, float* out) {
  for (int column = 0; column < kStripColumns; column += 4) {
    for (int i = 0; i < size; i += kLanes) {
      Vec four[4];
      transpose([&](int lane) { return (const float*)(state[column / kLanes] + i + lane) + column % kLanes; },
                four);
      for (int n = 0; n < 4; ++n) store(out + (column + n) * size + i, four[n]);
    }
  }
}

void computeStrip(const ggml_tensor* node, int64_t sequence, int64_t head, int firstColumn) {
  const int64_t* shape = node->src[kValue]->ne;
  const int64_t size = shape[0], heads = shape[1], tokens = shape[2], sequences = shape[3];
  const auto input = [&](Source source, int64_t token) {
    const ggml_tensor* t = node->src[source];
    return (const float*)((const char*)t->data + head % t->ne[1] * t->nb[1] + token * t->nb[2] +
                          sequence / (sequences / t->ne[3]) * t->nb[3]);
  };
  // ggml keeps a column's floats together. After the outputs come the latest states, newest first.
  const int keptStates = ggml_get_op_params_i32(node, 0);
  const int64_t stateOffset = ((sequence * heads + head) * size + firstColumn) * size;
  const float* const before = (const float*)node->src[kState]->data + stateOffset;
  float* const after = (float*)node->data + size * heads * tokens * sequences + stateOffset;

  Vec state[kStripVectors][kMaxSize], recalled[kStripVectors];
  const float* key = input(kKey, 0);
  for (int v = 0; v < kStripVectors; ++v) {
    const float* const columns = before + v * kLanes * size;
    for (int i = 0; i < size; i += 4)
      transpose([&](int lane) { return columns + lane * size + i; }, state[v] + i);
    recalled[v] = splat(0);
    for (int i = 0; i < size; ++i) recalled[v] = mulAdd(recalled[v], state[v][i], splat(key[i]));
  }
  for (int64_t token = 0; token < tokens; ++token) {
    const float *query = input(kQuery, token), *value = input(kValue, token) + firstColumn;
    const float* nextKey = input(kKey, std::min(token + 1, tokens - 1));
    const Vec decay = splat(expf(*input(kGate, token))), beta = splat(*input(kBeta, token));
    Vec delta[kStripVectors], output[kStripVectors];
    KVCHAT_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      delta[v] = mul(beta, sub(load(value + v * kLanes), mul(decay, recalled[v])));
      output[v] = recalled[v] = splat(0);
    }
    for (int i = 0; i < size; ++i) {
      KVCHAT_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const Vec updated = state[v][i] = mulAdd(mul(state[v][i], decay), delta[v], splat(key[i]));
        output[v] = mulAdd(output[v], updated, splat(query[i]));
        recalled[v] = mulAdd(recalled[v], updated, splat(nextKey[i]));
      }
    }
    float* const out = (float*)node->data + ((sequence * tokens + token) * heads + head) * size + firstColumn;
    KVCHAT_UNROLL for (int v = 0; v < kStripVectors; ++v)
        store(out + v * kLanes, mul(output[v], splat(1 / sqrtf(size))));
    key = nextKey;
    const int64_t tokensBack = tokens - 1 - token;
    if (tokensBack < keptStates)
      storeStrip(state, size, after + tokensBack * size * size * heads * sequences);
  }
}

// A gate for each dimension is left to ggml.
bool takes(const ggml_tensor* node) {
  const int64_t size = node->src[kValue]->ne[0];
  return node->type == GGML_TYPE_F32 && size % kStripColumns == 0 && size <= kMaxSize &&
         node->src[kValue]->ne[2] > 0 && node->src[kGate]->ne[0] == 1;
}

size_t workBytes(const ggml_tensor*, int threads) {
  WorkBuffer buffer;
  WorkQueue(buffer, threads);
  return buffer.bytes();
}

void compute(const ggml_compute_params* params, ggml_tensor* node) {
  const ggml_tensor* values = node->src[kValue];
  const int64_t strips = values->ne[0] / kStripColumns, heads = values->ne[1];
  WorkBuffer buffer(params->wdata);
  const WorkQueue queue(buffer, params->nth);
  if (params->ith == 0) queue.fill(strips * heads * values->ne[3]);
  ggml_barrier(params->threadpool);
  queue.drain(params->ith, [&](int64_t unit) {
    computeStrip(node, unit / strips / heads, unit / strips % heads, unit % strips * kStripColumns);
  });
}

}  // namespace

const kvchat::Kernel kvchat::kDeltaNet = {takes, workBytes, compute};

#endif
