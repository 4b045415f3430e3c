#pragma once

// For few rows, as when decoding: dimensions lie along the vector lanes, and cells are read straight
// from the cache, since memory and not arithmetic is the limit.

#include "block.h"

namespace {

class NarrowLayout {
  static constexpr int kGroupRows = kRegisters == 32 ? 4 : 3;  // Rows held in registers at once.
  static constexpr int kValueVectors = kRegisters == 32 ? 4 : 3;

 public:
  NarrowLayout(const Block& block, float* scratch, const Partial& partial)
      : block_(block), partial_(partial), queries_(scratch), scores_(scratch + block.rows * block.keys.size) {
    const int size = block.keys.size;
    for (int row = 0; row < block.rows; ++row) {
      const float* query = block.query(row);
      for (int d = 0; d < size; d += kLanes)
        store(queries_ + row * size + d, mul(load(query + d), splat(block.scale)));
    }
    std::fill_n(partial.weighted, block.rows * block.values.size, 0.0f);
  }

  void attend(const Tile& tile, const Tile& next) {
    for (int first = 0; first < block_.rows; first += kGroupRows) {
      const Tile* upcoming = first == 0 && next.count > 0 ? &next : nullptr;
      withConstant<kGroupRows>(block_.rows - first, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        float decay[kRows];
        block_.keys.withFormat([&](auto format) { score<kRows>(format, tile, first, upcoming); });
        for (int r = 0; r < kRows; ++r) decay[r] = softmax(tile, first + r, scores_ + r * kTileCells);
        block_.values.withFormat([&](auto format) { weigh<kRows>(format, tile, first, decay, upcoming); });
      });
    }
  }

  void finish() const {}

 private:
  template <int Rows, typename Format>
  void score(Format, const Tile& tile, int first, const Tile* upcoming) {
    const Cells keys = block_.keys;
    const float* queries = queries_ + first * keys.size;
    for (int start = 0; start < tile.count; start += kLanes) {
      Vec products[Rows][kLanes];
      for (int c = 0; c < kLanes; c += 2) {
        const char* cells[2] = {keys[tile.cells[start + c]], keys[tile.cells[start + c + 1]]};
        for (int n = 0; upcoming && n < 2; ++n) keys.request(upcoming->cells[start + c + n]);
        Vec sums[Rows][2];
        forEachSum(sums, [](Vec& sum, int, int) { sum = splat(0); });
        for (int d = 0; d < keys.size; d += kLanes) {
          const Vec key[2] = {Format::at(cells[0], d), Format::at(cells[1], d)};
          forEachSum(sums, [&](Vec& sum, int r, int n) {
            sum = mulAdd(sum, key[n], load(queries + r * keys.size + d));
          });
        }
        forEachSum(sums, [&](Vec& sum, int r, int n) { products[r][c + n] = sum; });
      }
      for (int r = 0; r < Rows; ++r) {
        const Vec scores = laneSums(products[r]);
        store(scores_ + r * kTileCells + start, block_.cap == 0 ? scores : softCap(scores, block_.cap));
      }
    }
  }

  // Turns scores into weights, and returns the factor for what the row has summed so far.
  float softmax(const Tile& tile, int row, float* scores) {
    if (tile.masked) {
      const ggml_fp16_t* mask = block_.maskOf(block_.tokenOf(row));
      for (int c = 0; c < tile.count; ++c) scores[c] += GGML_CPU_FP16_TO_FP32(mask[tile.columns[c]]);
    }
    std::fill(scores + tile.count, scores + roundUp(tile.count, kLanes), -INFINITY);
    const float previous = partial_.maximum[row];
    Vec largest = splat(previous), total = splat(0);
    for (int c = 0; c < tile.count; c += kLanes) largest = larger(largest, load(scores + c));
    const float maximum = largestLane(largest);
    for (int c = 0; c < tile.count; c += kLanes) {
      const Vec weight = exponential(sub(load(scores + c), splat(maximum)));
      store(scores + c, weight);
      total = add(total, weight);
    }
    const float decay = maximum == previous ? 1.0f : expf(previous - maximum);
    partial_.maximum[row] = maximum;
    partial_.total[row] = partial_.total[row] * decay + laneSum(total);
    return decay;
  }

  template <int Rows, typename Format>
  void weigh(Format, const Tile& tile, int first, const float* decay, const Tile* upcoming) {
    const Cells values = block_.values;
    const float* weights = scores_;
    for (int d = 0; d < values.size; d += kValueVectors * kLanes) {
      withConstant<kValueVectors>((values.size - d) / kLanes, [&](auto vectors) {
        float* weighted = partial_.weighted + first * values.size + d;
        Vec sums[Rows][decltype(vectors)::value];
        forEachSum(sums, [&](Vec& sum, int r, int v) {
          sum = mul(load(weighted + r * values.size + v * kLanes), splat(decay[r]));
        });
        const auto value = [&](int c, int v) {
          if (v == 0 && d == 0 && upcoming) values.request(upcoming->cells[c]);
          return Format::at(values[tile.cells[c]], d + v * kLanes);
        };
        accumulate(sums, tile.count, value, [=](int r, int c) { return weights[r * kTileCells + c]; });
        forEachSum(sums,
                   [&](Vec& sum, int r, int v) { store(weighted + r * values.size + v * kLanes, sum); });
      });
    }
  }

  const Block& block_;
  const Partial& partial_;
  float *const queries_, *const scores_;
};

}  // namespace
