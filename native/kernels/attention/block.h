#pragma once

// A block is a run of query rows that share one KV head: row = token × group size + head in the group.
// It meets the cache one tile of cells at a time.

#include <algorithm>

#include "../lanes.h"

namespace {

constexpr int kTileCells = 64;
constexpr int kMaxBlockRows = 96;
constexpr ggml_fp16_t kHidden = 0xfc00;  // -infinity
// A finite start for running maxima, so that a row with nothing visible yields 0 and not NaN.
constexpr float kLowest = -1e30f;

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
  size_t stride;
  size_t bytes;
  int size;
  bool quantized;

  Cells(const ggml_tensor* tensor, int64_t head, int64_t slice)
      : data((const char*)tensor->data + head * tensor->nb[2] + slice * tensor->nb[3]),
        stride(tensor->nb[1]),
        bytes(ggml_row_size(tensor->type, tensor->ne[0])),
        size(tensor->ne[0]),
        quantized(tensor->type == GGML_TYPE_Q8_0) {}

  const char* operator[](int32_t cell) const { return data + cell * stride; }

  // Cells of one head lie too far apart for the hardware to foresee.
  KVCHAT_INLINE void request(int32_t cell) const {
    for (size_t offset = 0; offset < bytes; offset += 64) prefetch((*this)[cell] + offset);
  }

  template <typename Visit>
  KVCHAT_INLINE void withFormat(Visit visit) const {
    quantized ? visit(Q8Cell()) : visit(F16Cell());
  }
};

// The cells among kTileCells mask columns that some row of the block can see. Other cells
// are never read.
struct Tile {
  int count = 0;
  bool masked = false;  // Some row needs the mask added to its scores.
  int32_t columns[kTileCells];
  int32_t cells[kTileCells];  // Filled to the end by repeating the last.
};

struct Block {
  const ggml_tensor* node;
  int64_t slice, head, firstRow;
  int rows, group;
  float scale, cap;
  Cells keys, values;

  int64_t tokenOf(int row) const { return (firstRow + row) / group; }
  int64_t headOf(int row) const { return head * group + (firstRow + row) % group; }

  const float* query(int row) const {
    const ggml_tensor* q = node->src[0];
    return (const float*)((const char*)q->data + tokenOf(row) * q->nb[1] + headOf(row) * q->nb[2] +
                          slice * q->nb[3]);
  }

  const ggml_fp16_t* maskOf(int64_t token) const {
    const ggml_tensor* mask = node->src[3];
    return (const ggml_fp16_t*)((const char*)mask->data + token * mask->nb[1] +
                                slice % mask->ne[3] * mask->nb[3]);
  }

  void gather(int64_t start, int width, Tile& tile) const {
    ggml_fp16_t seen[kTileCells] = {}, biased[kTileCells] = {};
    if (node->src[3] == nullptr) {
      std::fill_n(seen, width, 1);
    } else {
      for (int64_t token = tokenOf(0), last = tokenOf(rows - 1); token <= last; ++token) {
        const ggml_fp16_t* mask = maskOf(token) + start;
        for (int i = 0; i < width; ++i) {
          seen[i] |= mask[i] ^ kHidden;
          biased[i] |= mask[i];
        }
      }
    }
    const ggml_tensor* lists = node->src[5];
    const int32_t* list = lists ? (const int32_t*)((const char*)lists->data + slice * lists->nb[1]) : nullptr;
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

// A block's softmax over some of the cells, not yet normalised. `weighted` has one row per query row.
struct Partial {
  float *maximum, *total, *weighted;

  static size_t floats(int rows, int valueSize) { return roundUp(rows, 16) * (2 + valueSize); }
  Partial(float* memory, int rows)
      : maximum(memory), total(memory + roundUp(rows, 16)), weighted(total + roundUp(rows, 16)) {}
};

// sums[n][v] += Σ_k vector(k, v) × scalar(n, k), all in registers: the one inner loop of both layouts.
template <int N, int Vectors, typename LoadVector, typename LoadScalar>
KVCHAT_INLINE void accumulate(Vec (&sums)[N][Vectors], int depth, LoadVector vector, LoadScalar scalar) {
  for (int k = 0; k < depth; ++k) {
    Vec loaded[Vectors];
    KVCHAT_UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = vector(k, v);
    KVCHAT_UNROLL for (int n = 0; n < N; ++n) {
      const Vec factor = splat(scalar(n, k));
      KVCHAT_UNROLL for (int v = 0; v < Vectors; ++v) sums[n][v] = mulAdd(sums[n][v], loaded[v], factor);
    }
  }
}

}  // namespace
