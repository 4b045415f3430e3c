// Flash attention for a few new tokens over a long history. All query heads that share a KV head, over
// all tokens, read each cell once; when that leaves too few blocks for the threads, they share the cells.

#include "../lanes.h"

#ifdef KVCHAT_HAS_LANES

#include "../kernel.h"
#include "narrow.h"
#include "plan.h"
#include "wide.h"

namespace {

class Attention {
 public:
  Attention(const ggml_tensor* node, WorkBuffer& buffer, int threads)
      : node_(node),
        keySize_(node->src[1]->ne[0]),
        valueSize_(node->src[2]->ne[0]),
        heads_(node->src[1]->ne[2]),
        rows_(ggml_nrows(node) / heads_),
        own_(node, threads, false),
        common_(node, threads, true),
        maxParts_(own_.maxShares() + (CommonCells::mayPay(node) ? common_.maxShares() : 0)),
        scratchBytes_(std::max(scratchBytes<NarrowLayout>(), scratchBytes<WideLayout>())),
        scratch_(buffer.take<char>(threads * scratchBytes_)),
        partials_(
            buffer.take<char>(maxParts_ > 1 ? heads_ * rows_ * maxParts_ * Partial::bytes(valueSize_) : 0)),
        commonCells_(buffer.take<CommonCells>(1)),
        queue_(buffer, threads) {}

  void compute(const ggml_compute_params* params) const {
    if (params->ith == 0) {
      new (commonCells_) CommonCells;
      if (CommonCells::mayPay(node_)) commonCells_->find(node_->src[5]);
      queue_.fill(commonUnits() + own_.units());
    }
    ggml_barrier(params->threadpool);
    queue_.drain(params->ith, [&](int64_t unit) {
      const bool isCommon = unit < commonUnits();
      const Stage& stage = isCommon ? common_ : own_;
      const int64_t index = isCommon ? unit : unit - commonUnits();
      const Block block = stage.block(index / stage.shares(), *commonCells_);
      const Share share{int(index % stage.shares()), stage.shares(), isCommon ? own_.shares() : 0};
      WorkBuffer scratch(scratch_ + params->ith * scratchBytes_);
      block.rows < kMinWideRows ? attend<NarrowLayout>(block, share, scratch)
                                : attend<WideLayout>(block, share, scratch);
    });
    if (parts() == 1) return;

    ggml_barrier(params->threadpool);
    forOwnShare(params, heads_ * rows_, [&](int64_t index) {
      writeRow(index / rows_, index % rows_, partialsOf(index / rows_, index % rows_));
    });
  }

 private:
  struct Share {
    int index, count, firstPart;
  };

  template <typename Layout>
  size_t scratchBytes() const {
    WorkBuffer scratch;
    Layout(scratch, keySize_, valueSize_);
    return scratch.bytes();
  }

  int64_t commonUnits() const { return commonCells_->count > 0 ? common_.units() : 0; }
  // Each share of each stage gives a row one partial.
  int parts() const { return own_.shares() + (commonCells_->count > 0 ? common_.shares() : 0); }
  char* partialsOf(int64_t head, int64_t row) const {
    return partials_ + (head * rows_ + row) * maxParts_ * Partial::bytes(valueSize_);
  }

  template <typename Layout>
  KVCHAT_NOINLINE void attend(const Block& block, Share share, WorkBuffer& scratch) const {
    int64_t column = share.index * block.tileColumns;
    const auto gatherNext = [&](Tile& tile) {
      for (tile.count = 0; tile.count == 0 && column < block.columns;
           column += share.count * block.tileColumns) {
        block.gather(column, tile);
      }
    };
    // A row's only partial is used at once. The layouts fill up to four at a time.
    alignas(kCacheLine) char passing[4][Partial::bytes(kMaxHeadSize)];
    const bool isWhole = parts() == 1;
    const auto partialAt = [&](int head, int row) -> Partial& {
      if (isWhole) return *(Partial*)passing[row % 4];
      char* const all = partialsOf(block.firstHead + head, block.firstRow + row);
      return *(Partial*)(all + (share.firstPart + share.index) * Partial::bytes(valueSize_));
    };
    const auto done = [&](int head, int row) {
      if (isWhole) writeRow(block.firstHead + head, block.firstRow + row, passing[row % 4]);
    };

    Tile tiles[2];
    gatherNext(tiles[0]);
    if (tiles[0].count == 0) {
      for (int index = 0; index < block.heads * block.rows; ++index) {
        partialAt(index / block.rows, index % block.rows) = {kLowest, 0};
        done(index / block.rows, index % block.rows);
      }
      return;
    }
    for (const Cells& cells : {block.keys, block.values}) {
      Lookahead(cells, block.heads, tiles[0]).request(block.heads * kTileCells);
    }
    Layout layout(scratch, keySize_, valueSize_);
    layout.begin(block);
    for (int current = 0; tiles[current].count > 0; current ^= 1) {
      Tile& next = tiles[current ^ 1];
      gatherNext(next);
      Lookahead nextKeys(block.keys, block.heads, next), nextValues(block.values, block.heads, next);
      for (int head = 0; head < block.heads; ++head)
        layout.attend(head, tiles[current], nextKeys, nextValues);
    }
    layout.finish(partialAt, done);
  }

  // Merges a row's partials, adds its sink, and writes the result.
  void writeRow(int64_t cacheHead, int64_t row, char* partials) const {
    const ggml_tensor* sinks = node_->src[4];
    const auto partialOf = [&](int part) -> Partial& {
      return *(Partial*)(partials + part * Partial::bytes(valueSize_));
    };
    const int64_t group = node_->ne[1] / heads_, head = cacheHead * group + row % group, token = row / group;
    const float sink = sinks ? ((const float*)sinks->data)[head] : kLowest;
    const int count = parts();
    float maximum = sink;
    for (int part = 0; part < count; ++part) maximum = std::max(maximum, partialOf(part).maximum);
    const auto decay = [&](float from) { return from == maximum ? 1.0f : expf(from - maximum); };

    float* out = (float*)((char*)node_->data + head * node_->nb[1] + token % node_->ne[2] * node_->nb[2] +
                          token / node_->ne[2] * node_->nb[3]);
    float total = sinks ? decay(sink) : 0;
    std::fill_n(out, valueSize_, 0.0f);
    for (int part = 0; part < count; ++part) {
      Partial& partial = partialOf(part);
      if (partial.total == 0) continue;
      const float factor = decay(partial.maximum);
      total += partial.total * factor;
      ggml_vec_mad_f32(valueSize_, out, partial.weighted(), factor);
    }
    if (total != 0) ggml_vec_scale_f32(valueSize_, out, 1 / total);
  }

  const ggml_tensor* node_;
  const int keySize_, valueSize_;
  const int64_t heads_, rows_;  // KV heads, and the rows of each.
  const Stage own_, common_;
  const int maxParts_;
  const size_t scratchBytes_;
  char *const scratch_, *const partials_;
  CommonCells* const commonCells_;
  const WorkQueue queue_;
};

bool isSupportedCache(const ggml_tensor* cache) {
  return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0) &&
         cache->nb[0] == ggml_type_size(cache->type) && cache->ne[0] >= 64 && cache->ne[0] <= kMaxHeadSize &&
         cache->ne[0] % 16 == 0;
}

bool takes(const ggml_tensor* node) {
  const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
  const bool hasAlibi = ggml_get_op_params_f32(node, 1) != 0;
  return q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) && isSupportedCache(k) &&
         isSupportedCache(v) && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && !hasAlibi &&
         !ggml_is_empty(k) && !ggml_is_empty(q) &&
         (mask ? mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 : node->src[5] == nullptr);
}

size_t workBytes(const ggml_tensor* node, int threads) {
  WorkBuffer buffer;
  Attention(node, buffer, threads);
  return buffer.bytes();
}

void compute(const ggml_compute_params* params, ggml_tensor* node) {
  WorkBuffer buffer(params->wdata);
  Attention(node, buffer, params->nth).compute(params);
}

}  // namespace

const kvchat::Kernel kvchat::kAttention = {takes, workBytes, compute};

#endif
