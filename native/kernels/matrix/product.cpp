// Products of quantised weights with tokens, plain (MUL_MAT) and routed to experts (MUL_MAT_ID).
// A unit of work is one panel of rows times one batch of tokens.

#include "weights.h"

#ifdef KVCHAT_HAS_PRODUCTS

#include "../kernel.h"
#include "batches.h"
#include "micro_kernel.h"

namespace {

// Far enough ahead to hide memory's latency, and near enough to stay in the cache.
constexpr int kLookaheadBytes = 4096;

template <typename Format>
class Product {
  using Math = typename Format::Math;
  static constexpr int kSlabBlocks = kSlabColumns / Format::kBlockColumns;
  static constexpr int kSlabRowBytes = kSlabBlocks * Format::kBlockBytes,
                       kSlabBytes = kSlabRowBytes * kPanelRows;

 public:
  Product(const ggml_tensor* node, WorkBuffer& buffer, int threads)
      : weights_(node->src[0]),
        tokens_(node->src[1]),
        isPacked_(kvchat::isPacked(weights_)),
        slabs_(divideUp(weights_->ne[0], kSlabColumns)),
        panels_(divideUp(weights_->ne[1], kPanelRows)),
        tokenCount_(ggml_nrows(tokens_)),
        inputs_(buffer.take<Input<Math>>(slabs_ * tokenCount_)),
        batches_(node, buffer),
        queue_(buffer, threads) {}

  void compute(const ggml_compute_params* params) const {
    if (params->ith == 0) queue_.fill(batches_.fill() * panels_);
    roundInputs(params->ith, params->nth);
    ggml_barrier(params->threadpool);
    queue_.drain(params->ith, [&](int64_t unit) { multiplyPanel(batches_[unit / panels_], unit % panels_); });
  }

 private:
  int columnsOf(int slab) const {
    return std::min<int64_t>(kSlabColumns, weights_->ne[0] - slab * kSlabColumns);
  }

  void roundInputs(int thread, int threads) const {
    const int64_t all = tokenCount_ * slabs_, end = firstUnit(all, thread + 1, threads);
    for (int64_t next = firstUnit(all, thread, threads); next < end;) {
      const int64_t token = next / slabs_, matrix = token / tokens_->ne[1];
      const float* values =
          (const float*)((const char*)tokens_->data + token % tokens_->ne[1] * tokens_->nb[1] +
                         matrix % tokens_->ne[2] * tokens_->nb[2] + matrix / tokens_->ne[2] * tokens_->nb[3]);
      for (int slab = next % slabs_; slab < slabs_ && next < end; ++slab, ++next) {
        inputs_[slab * tokenCount_ + token].round(values + slab * kSlabColumns, columnsOf(slab),
                                                  Format::kBias);
      }
    }
  }

  void multiplyPanel(const Batch& batch, int64_t panel) const {
    const size_t stride = weights_->nb[1];
    const char* const start = batch.weights + panel * kPanelRows * stride;
    const int rows = std::min<int64_t>(kPanelRows, weights_->ne[1] - panel * kPanelRows);
    // Rows as the file has them are all read at once, so the whole next panel must be on its way.
    const char* const upcoming = start + (isPacked_ ? kSlabBytes + kLookaheadBytes : kPanelRows * stride);
    const int passes = divideUp(batch.tokens, kRegisterTokens);
    // For few tokens, packing takes longer than multiplying, so that is when memory should be busy.
    const bool packingFetches = !isPacked_ && passes == 1;
    const int bytesPerGroup =
        packingFetches ? 0 : roundUp(divideUp(kSlabBytes / Math::kGroups, passes), kCacheLine);
    PanelSums sums[kMaxBatchTokens];
    memset(sums, 0, batch.tokens * sizeof(PanelSums));
    for (int slab = 0; slab < slabs_; ++slab) {
      const Lookahead ahead{upcoming + slab * kSlabBytes, bytesPerGroup};
      alignas(kCacheLine) char packedNow[kSlabBytes];
      if (!isPacked_) {
        Format::pack(start + slab * kSlabRowBytes, stride, rows, columnsOf(slab) / Format::kBlockColumns,
                     packedNow, packingFetches ? ahead.start : nullptr);
      }
      multiplySlab({isPacked_ ? start + slab * kSlabBytes : packedNow}, slab, batch, sums, ahead);
    }
    float* const* outputs = batches_.outputsOf(batch);
    for (int token = 0; token < batch.tokens; ++token) {
      float* const out = outputs[token] + panel * kPanelRows;
      // A copy of a constant size is two stores, not a call.
      rows == kPanelRows ? memcpy(out, sums[token], sizeof(PanelSums))
                         : memcpy(out, sums[token], rows * sizeof(float));
    }
  }

  void multiplySlab(PackedSlab<Format> packed, int slab, const Batch& batch, PanelSums* sums,
                    Lookahead ahead) const {
    const int groups = columnsOf(slab) / Math::kGroupColumns;
    const char* const aheadEnd = ahead.start + kSlabBytes;
    const Input<Math>* inputs = inputs_ + slab * tokenCount_;
    const int32_t* which = batches_.inputsOf(batch);
    const auto pass = [&](auto weights, auto tokens) {
      multiply<tokens()>(weights, groups, inputs, which, sums, ahead);
      which += tokens();
      sums += tokens();
      ahead.start += Math::kGroups * ahead.bytesPerGroup;
      if (ahead.start >= aheadEnd) ahead.bytesPerGroup = 0;
    };
    if (batch.tokens <= kRegisterTokens) {
      return withConstant<kRegisterTokens>(batch.tokens, [&](auto tokens) { pass(packed, tokens); });
    }
    typename UnpackedSlab<Math>::Store kept;
    pass(UnpackingSlab<Format>{packed, &kept}, std::integral_constant<int, kRegisterTokens>());
    for (int left = batch.tokens - kRegisterTokens; left > 0; left -= kRegisterTokens) {
      withConstant<kRegisterTokens>(left, [&](auto tokens) { pass(UnpackedSlab<Math>{&kept}, tokens); });
    }
  }

  const ggml_tensor *weights_, *tokens_;
  const bool isPacked_;
  const int64_t slabs_, panels_, tokenCount_;
  Input<Math>* const inputs_;  // [slab][token]
  const Batches batches_;
  const WorkQueue queue_;
};

// Whether nearly every matrix that the node reads serves a single token.
bool usesWeightsOnce(const ggml_tensor* node) {
  if (node->op == GGML_OP_MUL_MAT) return node->ne[1] == 1;
  return node->ne[2] == 1 || 2 * ggml_nrows(node) <= node->src[0]->ne[2];
}

bool takes(const ggml_tensor* node) {
  const ggml_tensor *weights = node->src[0], *tokens = node->src[1];
  // Packing on the fly does not repay one use.
  if (!kvchat::isPacked(weights) && usesWeightsOnce(node)) return false;
  // With fewer rows, most lanes would be idle.
  return hasFormat(weights->type) && weights->nb[0] == ggml_type_size(weights->type) &&
         weights->ne[1] >= kLanes && tokens->type == GGML_TYPE_F32 && tokens->nb[0] == sizeof(float) &&
         !ggml_is_empty(weights) && node->type == GGML_TYPE_F32;
}

size_t workBytes(const ggml_tensor* node, int threads) {
  WorkBuffer buffer;
  withFormat(node->src[0]->type, [&](auto format) { Product<decltype(format)>(node, buffer, threads); });
  return buffer.bytes();
}

void compute(const ggml_compute_params* params, ggml_tensor* node) {
  WorkBuffer buffer(params->wdata);
  withFormat(node->src[0]->type,
             [&](auto format) { Product<decltype(format)>(node, buffer, params->nth).compute(params); });
}

}  // namespace

const kvchat::Kernel kvchat::kProduct = {takes, workBytes, compute};

#endif
