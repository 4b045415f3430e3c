#pragma once

// A block is a run of query rows, for each of a few neighbouring KV heads. It meets the cache one tile of
// cells at a time. Rows are numbered through the whole batch:
//
//   row = (slice × tokens in a slice + token) × heads that share a KV head + head among those

#include <algorithm>

#include "../integer_lanes.h"
#include "../work.h"

namespace {

constexpr int kTileCells = 64;
constexpr int kMaxHeadSize = 256;
// Over all of a block's heads.
constexpr int kMaxBlockRows = 192;
constexpr ggml_fp16_t kHidden = 0xfc00;  // -infinity
// A finite start for running maxima, so that a row with nothing visible yields 0 and not NaN.
constexpr float kLowest = -1e30f;

// A hidden score is replaced, since adding to it would keep a NaN.
KVCHAT_INLINE float withMask(float score, ggml_fp16_t mask) {
  return mask == kHidden ? -INFINITY : score + GGML_CPU_FP16_TO_FP32(mask);
}

struct F16Cell {
  static KVCHAT_INLINE Vec at(const char* cell, int d) { return load((const ggml_fp16_t*)cell + d); }
};

struct Q8Cell {
  static KVCHAT_INLINE Vec at(const char* cell, int d) {
    const block_q8_0& block = ((const block_q8_0*)cell)[unsigned(d) / QK8_0];
    return mul(load(block.qs + unsigned(d) % QK8_0), splat(GGML_CPU_FP16_TO_FP32(block.d)));
  }
};

// One head's keys or values.
struct Cells {
  const char* data;
  size_t stride, headStride, bytes;
  int size;
  bool quantized;

  Cells(const ggml_tensor* tensor, int64_t head, int64_t slice)
      : data((const char*)tensor->data + head * tensor->nb[2] + slice * tensor->nb[3]),
        stride(tensor->nb[1]),
        headStride(tensor->nb[2]),
        bytes(ggml_row_size(tensor->type, tensor->ne[0])),
        size(tensor->ne[0]),
        quantized(tensor->type == GGML_TYPE_Q8_0) {}

  const char* operator[](int32_t cell) const { return data + cell * stride; }

  Cells headsLater(int count) const {
    Cells later = *this;
    later.data += count * headStride;
    return later;
  }

  template <typename Visit>
  KVCHAT_INLINE void withFormat(Visit visit) const {
    quantized ? visit(Q8Cell()) : visit(F16Cell());
  }
};

// The cells among at most kTileCells mask columns that some row of the block can see. Other cells
// are never read.
struct Tile {
  int count = 0;
  bool masked = false;  // Some row needs the mask added to its scores.
  int32_t columns[kTileCells];
  int32_t cells[kTileCells];  // Filled to the end by repeating the last.
};

// Fetches a tile's keys or values from memory while the tile before it is computed. It goes through them in
// the order of their addresses, all heads of a cell at once, which is about twice as fast as head by head.
class Lookahead {
 public:
  Lookahead(const Cells& cells, int heads, const Tile& tile)
      : cells_(cells), heads_(heads), cell_(tile.cells), end_(tile.cells + tile.count) {}

  // A piece is one head of one cell.
  KVCHAT_INLINE void request(int pieces) {
    for (; pieces > 0 && cell_ < end_; --pieces) {
      const char* const piece = cells_[*cell_] + head_ * cells_.headStride;
      for (size_t offset = 0; offset < cells_.bytes; offset += kCacheLine) prefetch(piece + offset);
      if (++head_ == heads_) head_ = 0, ++cell_;
    }
  }

 private:
  Cells cells_;
  int heads_, head_ = 0;
  const int32_t *cell_, *end_;
};

struct Block {
  const ggml_tensor* node;
  int64_t firstHead, firstRow;
  int heads, rows, group;
  float scale, cap;
  Cells keys, values;  // Of the first head.
  // The block goes through this many columns of the mask, less those from skipFrom up to skipTo.
  int64_t columns, skipFrom = 0, skipTo = 0;
  int tileColumns = kTileCells;
  const int32_t* list = nullptr;  // The cell of each column, unless that is the column's own number.
  const ggml_fp16_t* masks[kMaxBlockRows];  // For each row; null without a mask.

  const float* query(int head, int row) const {
    const ggml_tensor* q = node->src[0];
    const int64_t token = (firstRow + row) / group,
                  queryHead = (firstHead + head) * group + (firstRow + row) % group;
    return (const float*)((const char*)q->data + token % q->ne[1] * q->nb[1] + queryHead * q->nb[2] +
                          token / q->ne[1] * q->nb[3]);
  }

  void gather(int64_t start, Tile& tile) const {
    const int width = std::min<int64_t>(tileColumns, columns - start);
    tile.count = 0;
    if (start >= skipFrom && start + width <= skipTo) return;
    ggml_fp16_t seen[kTileCells] = {}, biased[kTileCells] = {};
    if (masks[0] == nullptr) std::fill_n(seen, width, 1);
    for (int row = 0; masks[0] && row < rows; ++row) {
      if (row > 0 && masks[row] == masks[row - 1]) continue;
      const ggml_fp16_t* mask = masks[row] + start;
      for (int i = 0; i < width; ++i) {
        seen[i] |= mask[i] ^ kHidden;
        biased[i] |= mask[i];
      }
    }
    for (int64_t column = std::max(start, skipFrom); column < std::min(start + width, skipTo); ++column) {
      seen[column - start] = 0;
    }
    int count = 0, anySeen = 0, allSeen = 1, anyBiased = 0;
    for (int i = 0; i < kTileCells; ++i) {
      anySeen |= seen[i];
      allSeen &= seen[i] != 0;
      anyBiased |= seen[i] ? biased[i] : 0;
    }
    if (allSeen) {
      for (; count < kTileCells; ++count) tile.columns[count] = start + count;
      std::copy_n(list ? list + start : tile.columns, kTileCells, tile.cells);
    } else if (anySeen) {
      for (int i = 0; i < width; ++i) {
        if (!seen[i]) continue;
        tile.columns[count] = start + i;
        tile.cells[count++] = list ? list[start + i] : start + i;
      }
      std::fill(tile.cells + count, tile.cells + kTileCells, tile.cells[count - 1]);
    }
    tile.count = count;
    tile.masked = anyBiased;
  }
};

// One row's softmax over some of the cells, not yet normalised. With a total of 0, `weighted` is unwritten.
struct Partial {
  float maximum, total;
  float* weighted() { return (float*)((char*)this + kCacheLine); }

  static constexpr size_t bytes(int valueSize) { return kCacheLine + valueSize * sizeof(float); }
};

// sums[n][v] += Σ_k vector(k, v) × scalar(n, k), all in registers.
template <typename Vector, int N, int Vectors, typename LoadVector, typename SplatScalar>
KVCHAT_INLINE void accumulate(Vector (&sums)[N][Vectors], int depth, LoadVector vector, SplatScalar scalar) {
  for (int k = 0; k < depth; ++k) {
    Vector loaded[Vectors];
    KVCHAT_UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = vector(k, v);
    KVCHAT_UNROLL for (int n = 0; n < N; ++n) {
      const Vector factor = scalar(n, k);
      KVCHAT_UNROLL for (int v = 0; v < Vectors; ++v) sums[n][v] = mulAdd(sums[n][v], loaded[v], factor);
    }
  }
}

}  // namespace
