#pragma once

// How a node divides into units of work.

#include <numeric>

#include "block.h"

namespace {

constexpr int kMinWideRows = kLanes == 16 ? 10 : 8;
// Enough that a fast core can take work off a slow one.
constexpr int kUnitsPerThread = 4;
// A share has to repay the setting up of its rows.
constexpr int kTilesWorthAShare = 8;
// The neighbouring heads of a cell that are read in one go.
constexpr size_t kRunBytes = 4096;
// Two tiles of keys and two of values must stay in the second cache. That limits the cells of a narrow tile.
constexpr size_t kNarrowTileBytes = 64 << 10;

// Streams that began alike, as with one system prompt, have the same run of cells in their lists.
struct CommonCells {
  static constexpr int kMaxSlices = 256;
  int64_t count = 0;
  int32_t firstColumn[kMaxSlices];  // In each slice's list.

  // With more rows than this in a slice, reading the cells is no longer the cost.
  static bool mayPay(const ggml_tensor* node) {
    const ggml_tensor *q = node->src[0], *k = node->src[1];
    return node->src[5] && q->ne[3] > 1 && q->ne[3] <= kMaxSlices &&
           q->ne[1] * q->ne[2] / k->ne[2] <= 2 * kLanes;
  }

  // Looks for the run around the middle of the first list. Lists end with -1.
  void find(const ggml_tensor* lists) {
    const auto listOf = [&](int slice) {
      return (const int32_t*)((const char*)lists->data + slice * lists->nb[1]);
    };
    const int32_t* const first = listOf(0);
    const int64_t columns = lists->ne[0], length = std::find(first, first + columns, -1) - first,
                  middle = length / 2;
    int64_t before = middle, after = length - middle;
    for (int slice = 0; slice < lists->ne[1]; ++slice) {
      const int32_t* const list = listOf(slice);
      const int64_t at = std::find(list, list + columns, first[middle]) - list;
      after = std::mismatch(first + middle, first + middle + after, list + at, list + columns).first -
              (first + middle);
      int64_t back = 0;
      while (back < std::min(before, at) && list[at - back - 1] == first[middle - back - 1]) ++back;
      if (after == 0) return;
      before = back;
      firstColumn[slice] = at;
    }
    if (before + after < kTileCells) return;
    count = before + after;
    for (int slice = 0; slice < lists->ne[1]; ++slice) firstColumn[slice] -= before;
  }
};

// Blocks that cover all rows and heads. A unit is a block with one of `shares` interleaved sets of its tiles.
// A block stays within one slice, unless the stage is for the cells that all slices have in common.
class Stage {
 public:
  Stage(const ggml_tensor* node, int threads, bool isCommon) : node_(node), isCommon_(isCommon) {
    const ggml_tensor *q = node->src[0], *k = node->src[1];
    columns_ = node->src[5] ? node->src[5]->ne[0] : k->ne[1];
    group_ = q->ne[2] / k->ne[2];
    spanRows_ = q->ne[1] * group_ * (isCommon ? q->ne[3] : 1);
    blockRows_ = roundUp(divideUp(spanRows_, divideUp(spanRows_, kMaxBlockRows)), kLanes);
    rowRuns_ = divideUp(spanRows_, blockRows_);
    const int64_t wantedHeads = divideUp(kRunBytes, ggml_row_size(k->type, k->ne[0]));
    const int64_t roomyHeads =
        spanRows_ > 2 * kLanes ? 1 : kMaxBlockRows / (spanRows_ < kMinWideRows ? spanRows_ : blockRows_);
    headRuns_ = divideUp(k->ne[2], std::min(wantedHeads, roomyHeads));
    blocks_ = (isCommon ? 1 : q->ne[3]) * headRuns_ * rowRuns_;

    // Blocks are cut into shares until the units divide evenly among the threads, and further while each
    // share stays long. They are never cut into more than the threads can use.
    const int64_t tiles = divideUp(columns_, kTileCells),
                  even = threads / std::gcd<int64_t>(blocks_, threads);
    maxShares_ = std::min(tiles, divideUp(kUnitsPerThread * threads, blocks_));
    shares_ = std::min<int64_t>(maxShares_, std::max(even, tiles / kTilesWorthAShare / even * even));
  }

  int shares() const { return shares_; }
  // For as many threads or fewer, since ggml may run a node on fewer than it planned for.
  int maxShares() const { return maxShares_; }
  int64_t units() const { return blocks_ * shares_; }

  Block block(int64_t index, const CommonCells& common) const {
    const ggml_tensor *q = node_->src[0], *k = node_->src[1], *mask = node_->src[3], *lists = node_->src[5];
    // Later rows see more cells, so they start first.
    const int64_t firstRow = (rowRuns_ - 1 - index % rowRuns_) * blockRows_;
    const int64_t headRun = index / rowRuns_ % headRuns_, slice = index / rowRuns_ / headRuns_;
    const int64_t head = k->ne[2] * headRun / headRuns_, cacheSlice = slice / (q->ne[3] / k->ne[3]);
    const float scale = ggml_get_op_params_f32(node_, 0), cap = ggml_get_op_params_f32(node_, 2);
    Block block{node_,
                head,
                slice * spanRows_ + firstRow,
                int(k->ne[2] * (headRun + 1) / headRuns_ - head),
                int(std::min(blockRows_, spanRows_ - firstRow)),
                group_,
                cap == 0 ? scale : scale / cap,
                cap,
                Cells(k, head, cacheSlice),
                Cells(node_->src[2], head, cacheSlice),
                isCommon_ ? common.count : columns_};
    if (block.rows < kMinWideRows)
      block.tileColumns = std::clamp<int>(kNarrowTileBytes / k->nb[1] / 16 * 16, 16, kTileCells);
    const auto firstColumnIn = [&](int64_t of) { return isCommon_ ? common.firstColumn[of] : 0; };
    if (lists)
      block.list = (const int32_t*)((const char*)lists->data + slice * lists->nb[1]) + firstColumnIn(slice);
    if (!isCommon_ && common.count > 0) {
      block.skipFrom = common.firstColumn[slice];
      block.skipTo = block.skipFrom + common.count;
    }
    for (int row = 0; mask && row < block.rows; ++row) {
      const int64_t token = (block.firstRow + row) / group_, rowSlice = token / q->ne[1];
      const char* const start =
          (const char*)mask->data + token % q->ne[1] * mask->nb[1] + rowSlice % mask->ne[3] * mask->nb[3];
      block.masks[row] = (const ggml_fp16_t*)start + firstColumnIn(rowSlice);
    }
    return block;
  }

 private:
  const ggml_tensor* node_;
  bool isCommon_;
  int group_, shares_, maxShares_;
  int64_t columns_, spanRows_, blockRows_, rowRuns_, headRuns_, blocks_;
};

}  // namespace
