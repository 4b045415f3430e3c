// Flash attention for a few new tokens over a long history. All query heads that share a KV head, over
// all tokens, read each cell once; when that leaves too few blocks for the threads, they share the cells.

#include "../lanes.h"

#ifdef KVCHAT_HAS_LANES

#include <numeric>

#include "../kernel.h"
#include "narrow.h"
#include "wide.h"

namespace {

constexpr int kMinWideRows = kLanes == 16 ? 10 : 8;
constexpr int kUnitsPerThread = 4;
constexpr size_t kAlignment = 64;

bool isSupportedCache(const ggml_tensor* cache) {
  return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0) &&
         cache->nb[0] == ggml_type_size(cache->type) && cache->ne[0] >= 64 && cache->ne[0] <= 256 &&
         cache->ne[0] % 16 == 0;
}

bool isSupported(const ggml_tensor* node) {
  const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
  const bool hasAlibi = ggml_get_op_params_f32(node, 1) != 0;
  return q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) && isSupportedCache(k) &&
         isSupportedCache(v) && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && !hasAlibi &&
         !ggml_is_empty(k) && !ggml_is_empty(q) &&
         (mask ? mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 : node->src[5] == nullptr);
}

// How a node divides into units of work: each block, times `shares` interleaved sets of its tiles.
struct Plan {
  const ggml_tensor* node;
  int64_t columns, rowsPerHead, blocksPerHead, blocks;
  int threads, group, blockRows, shares;
  size_t threadFloats, partialFloats;

  Plan(const ggml_tensor* node, int threads) : node(node), threads(threads) {
    const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    columns = node->src[5] ? node->src[5]->ne[0] : k->ne[1];
    group = q->ne[2] / k->ne[2];
    rowsPerHead = q->ne[1] * group;
    blockRows = roundUp(divideUp(rowsPerHead, divideUp(rowsPerHead, kMaxBlockRows)), kLanes);
    blocksPerHead = divideUp(rowsPerHead, blockRows);
    blocks = q->ne[3] * k->ne[2] * blocksPerHead;
    const int64_t evenShares = threads / std::gcd<int64_t>(blocks, threads);
    shares =
        std::min({evenShares, divideUp(kUnitsPerThread * threads, blocks), divideUp(columns, kTileCells)});
    partialFloats = Partial::floats(blockRows, v->ne[0]);
    threadFloats = WideLayout::scratchFloats(k->ne[0], v->ne[0]) + partialFloats;
  }

  size_t bytes() const {
    return (threads * threadFloats + (shares > 1 ? blocks * shares * partialFloats : 0)) * sizeof(float) +
           kAlignment;
  }

  Block block(int64_t index) const {
    const ggml_tensor *q = node->src[0], *k = node->src[1];
    // Later rows see more cells, so they start first.
    const int64_t firstRow = (blocksPerHead - 1 - index % blocksPerHead) * blockRows;
    const int64_t head = index / blocksPerHead % k->ne[2], slice = index / blocksPerHead / k->ne[2];
    const int64_t cacheSlice = slice / (q->ne[3] / k->ne[3]);
    const int rows = std::min<int64_t>(blockRows, rowsPerHead - firstRow);
    const float scale = ggml_get_op_params_f32(node, 0), cap = ggml_get_op_params_f32(node, 2);
    return {node,
            slice,
            head,
            firstRow,
            rows,
            group,
            cap == 0 ? scale : scale / cap,
            cap,
            Cells(k, head, cacheSlice),
            Cells(node->src[2], head, cacheSlice)};
  }
};

// Leaves the totals at 0, and `weighted` unwritten, when the share holds no visible cell.
template <typename Layout>
void attendShare(const Plan& plan, const Block& block, int share, float* scratch, const Partial& partial) {
  std::fill_n(partial.maximum, roundUp(block.rows, kLanes), kLowest);
  std::fill_n(partial.total, roundUp(block.rows, kLanes), 0.0f);
  int64_t column = share * kTileCells;
  const auto gatherNext = [&](Tile& tile) {
    for (tile.count = 0; tile.count == 0 && column < plan.columns; column += plan.shares * kTileCells) {
      block.gather(column, std::min<int64_t>(kTileCells, plan.columns - column), tile);
    }
  };
  Tile tiles[2];
  gatherNext(tiles[0]);
  if (tiles[0].count == 0) return;
  Layout layout(block, scratch, partial);
  for (int current = 0; tiles[current].count > 0; current ^= 1) {
    gatherNext(tiles[current ^ 1]);
    layout.attend(tiles[current], tiles[current ^ 1]);
  }
  layout.finish();
}

// Merges a row's shares, adds its sink, and writes the result.
void writeRow(const Plan& plan, const Block& block, int row, float* partials) {
  const ggml_tensor *node = plan.node, *sinks = node->src[4];
  const auto partialOf = [&](int share) {
    return Partial(partials + share * plan.partialFloats, plan.blockRows);
  };
  const int64_t head = block.headOf(row);
  const float sink = sinks ? ((const float*)sinks->data)[head] : kLowest;
  float maximum = sink;
  for (int share = 0; share < plan.shares; ++share)
    maximum = std::max(maximum, partialOf(share).maximum[row]);
  const auto decay = [&](float from) { return from == maximum ? 1.0f : expf(from - maximum); };

  const int size = block.values.size;
  float* out = (float*)((char*)node->data + head * node->nb[1] + block.tokenOf(row) * node->nb[2] +
                        block.slice * node->nb[3]);
  float total = sinks ? decay(sink) : 0;
  std::fill_n(out, size, 0.0f);
  for (int share = 0; share < plan.shares; ++share) {
    const Partial partial = partialOf(share);
    if (partial.total[row] == 0) continue;
    const float factor = decay(partial.maximum[row]);
    total += partial.total[row] * factor;
    ggml_vec_mad_f32(size, out, partial.weighted + row * size, factor);
  }
  if (total != 0) ggml_vec_scale_f32(size, out, 1 / total);
}

size_t workBytes(const ggml_tensor* node, int threads) { return Plan(node, threads).bytes(); }

void compute(const ggml_compute_params* params, ggml_tensor* node) {
  const Plan plan(node, params->nth);
  float* const work = (float*)GGML_PAD((uintptr_t)params->wdata, kAlignment);
  float* const own = work + params->ith * plan.threadFloats;
  float* const shared = work + params->nth * plan.threadFloats;

  // A few units are dealt out in turn; many are taken as threads come free, which costs a barrier.
  const int64_t units = plan.blocks * plan.shares;
  const bool dealt = plan.shares > 1 || units <= kUnitsPerThread * params->nth;
  if (!dealt) {
    if (params->ith == 0) ggml_threadpool_chunk_set(params->threadpool, params->nth);
    ggml_barrier(params->threadpool);
  }
  for (int64_t unit = params->ith; unit < units;
       unit = dealt ? unit + params->nth : ggml_threadpool_chunk_add(params->threadpool, 1)) {
    const Block block = plan.block(unit / plan.shares);
    float* const memory = plan.shares > 1 ? shared + unit * plan.partialFloats : own;
    const auto attend = block.rows < kMinWideRows ? attendShare<NarrowLayout> : attendShare<WideLayout>;
    attend(plan, block, unit % plan.shares, own + plan.partialFloats, Partial(memory, plan.blockRows));
    for (int row = 0; plan.shares == 1 && row < block.rows; ++row) writeRow(plan, block, row, memory);
  }
  if (plan.shares == 1) return;

  ggml_barrier(params->threadpool);
  const int64_t rows = std::min<int64_t>(plan.blockRows, plan.rowsPerHead);
  const int64_t begin = plan.blocks * rows * params->ith / params->nth;
  const int64_t end = plan.blocks * rows * (params->ith + 1) / params->nth;
  for (int64_t index = begin / rows; index * rows < end; ++index) {
    const Block block = plan.block(index);
    const int64_t last = std::min<int64_t>(block.rows, end - index * rows);
    for (int64_t row = std::max<int64_t>(0, begin - index * rows); row < last; ++row) {
      writeRow(plan, block, row, shared + index * plan.shares * plan.partialFloats);
    }
  }
}

}  // namespace

const kvchat::Kernel kvchat::kAttention = {isSupported, workBytes, compute};

#endif
