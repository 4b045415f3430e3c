#pragma once

// For many rows: rows lie along the vector lanes, so keys need no transposing and the softmax no
// horizontal sums. Each tile is converted to F32 once and then serves every strip of rows.

#include "block.h"

namespace {

class WideLayout {
  static constexpr int kStripVectors = 3;
  static constexpr int kStripRows = kStripVectors * kLanes;
  static constexpr int kStep = kRegisters / 4;  // Cells or dimensions held in registers at once.

 public:
  static size_t scratchFloats(int keySize, int valueSize) {
    return (kMaxBlockRows + kTileCells) * (keySize + valueSize) + kTileCells * kStripRows;
  }

  WideLayout(const Block& block, float* scratch, const Partial& partial)
      : block_(block),
        partial_(partial),
        paddedRows_(roundUp(block.rows, kLanes)),
        queries_(scratch),
        weighted_(queries_ + paddedRows_ * block.keys.size),
        keys_(weighted_ + paddedRows_ * block.values.size),
        values_(keys_ + kTileCells * block.keys.size),
        scores_(values_ + kTileCells * block.values.size) {
    std::fill(queries_, keys_, 0.0f);
    forEachRow([&](int row, int stripStart, int width) {
      const float* query = block.query(row);
      float* column = queries_ + stripStart * block.keys.size + (row - stripStart);
      for (int d = 0; d < block.keys.size; ++d) column[d * width] = query[d] * block.scale;
    });
  }

  void attend(const Tile& tile, const Tile& next) {
    const int cells = roundUp(tile.count, kStep);
    convert(block_.keys, tile, cells, keys_);
    convert(block_.values, tile, cells, values_);
    for (int start = 0; start < paddedRows_; start += kStripRows) {
      withConstant<kStripVectors>((paddedRows_ - start) / kLanes, [&](auto vectors) {
        score<vectors()>(start, cells, start == 0 && next.count > 0 ? &next : nullptr);
        if (tile.masked) addMask(tile, start, vectors() * kLanes);
        weigh<vectors()>(start, tile.count);
      });
    }
  }

  void finish() const {
    const int size = block_.values.size;
    forEachRow([&](int row, int stripStart, int width) {
      const float* column = weighted_ + stripStart * size + (row - stripStart);
      for (int d = 0; d < size; ++d) partial_.weighted[row * size + d] = column[d * width];
    });
  }

 private:
  template <typename Visit>
  void forEachRow(Visit visit) const {
    for (int row = 0; row < block_.rows; ++row) {
      const int stripStart = row - row % kStripRows;
      visit(row, stripStart, std::min(kStripRows, paddedRows_ - stripStart));
    }
  }

  static void convert(const Cells& source, const Tile& tile, int cells, float* out) {
    const int size = source.size;
    source.withFormat([&](auto format) {
      for (int c = 0; c < cells; ++c) {
        const char* cell = source[tile.cells[c]];
        for (int d = 0; d < size; d += kLanes) store(out + c * size + d, format.at(cell, d));
      }
    });
  }

  template <int Vectors>
  void score(int start, int cells, const Tile* upcoming) {
    constexpr int kWidth = Vectors * kLanes;
    const int size = block_.keys.size;
    const float* queries = queries_ + start * size;
    float* const scores = scores_;
    for (int c = 0; c < cells; c += kStep) {
      for (int n = 0; upcoming && n < kStep; ++n) {
        block_.keys.request(upcoming->cells[c + n]);
        block_.values.request(upcoming->cells[c + n]);
      }
      const float* keys = keys_ + c * size;
      Vec sums[kStep][Vectors];
      forEachSum(sums, [](Vec& sum, int, int) { sum = splat(0); });
      accumulate(
          sums, size, [=](int d, int v) { return load(queries + d * kWidth + v * kLanes); },
          [=](int n, int d) { return keys[n * size + d]; });
      forEachSum(sums, [=](Vec& sum, int n, int v) { store(scores + (c + n) * kWidth + v * kLanes, sum); });
    }
    if (block_.cap == 0) return;
    for (int i = 0; i < cells * kWidth; i += kLanes) store(scores + i, softCap(load(scores + i), block_.cap));
  }

  void addMask(const Tile& tile, int start, int width) {
    for (int row = start; row < std::min(start + width, block_.rows); ++row) {
      const ggml_fp16_t* mask = block_.maskOf(block_.tokenOf(row));
      float* column = scores_ + (row - start);
      for (int c = 0; c < tile.count; ++c) {
        const ggml_fp16_t bias = mask[tile.columns[c]];
        if (bias == 0) continue;
        column[c * width] = bias == kHidden ? -INFINITY : column[c * width] + GGML_CPU_FP16_TO_FP32(bias);
      }
    }
  }

  template <int Vectors>
  void weigh(int start, int cells) {
    constexpr int kWidth = Vectors * kLanes;
    float* const scores = scores_;
    Vec decay[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      const int row = start + v * kLanes;
      float* column = scores + v * kLanes;
      const Vec previous = load(partial_.maximum + row);
      Vec maximum = previous, total = splat(0);
      for (int c = 0; c < cells; ++c) maximum = larger(maximum, load(column + c * kWidth));
      for (int c = 0; c < cells; ++c) {
        const Vec weight = exponential(sub(load(column + c * kWidth), maximum));
        store(column + c * kWidth, weight);
        total = add(total, weight);
      }
      decay[v] = exponential(sub(previous, maximum));
      store(partial_.maximum + row, maximum);
      store(partial_.total + row, mulAdd(total, load(partial_.total + row), decay[v]));
    }
    const int size = block_.values.size;
    for (int d = 0; d < size; d += kStep) {
      float* weighted = weighted_ + start * size + d * kWidth;
      const float* values = values_ + d;
      Vec sums[kStep][Vectors];
      forEachSum(sums, [&](Vec& sum, int n, int v) {
        sum = mul(load(weighted + n * kWidth + v * kLanes), decay[v]);
      });
      accumulate(
          sums, cells, [=](int c, int v) { return load(scores + c * kWidth + v * kLanes); },
          [=](int n, int c) { return values[c * size + n]; });
      forEachSum(sums, [=](Vec& sum, int n, int v) { store(weighted + n * kWidth + v * kLanes, sum); });
    }
  }

  const Block& block_;
  const Partial& partial_;
  const int paddedRows_;
  // queries_ and weighted_ are [strip][dimension][row]; scores_ is [cell][row] for one strip.
  float *const queries_, *const weighted_, *const keys_, *const values_, *const scores_;
};

}  // namespace
