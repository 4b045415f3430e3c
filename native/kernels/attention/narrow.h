#pragma once

// For few rows, as when decoding: dimensions lie along the vector lanes, and cells are read straight
// from the cache, since memory and not arithmetic is the limit.

#include "block.h"

namespace {

class NarrowLayout {
  static constexpr int kGroupRows = 4;  // Rows held in registers at once.
  static constexpr int kValueVectors = kRegisters == 32 ? 4 : 2;
  static constexpr int kCellsAhead = 6;  // About the latency of the second cache.

 public:
  NarrowLayout(WorkBuffer& scratch, int keySize, int valueSize)
      : queries_(scratch.take<float>(kMaxBlockRows * keySize)),
        weighted_(scratch.take<float>(kMaxBlockRows * valueSize)) {}

  void begin(const Block& block) {
    block_ = &block;
    const int size = block.keys.size, rows = block.heads * block.rows;
    for (int row = 0; row < rows; ++row) {
      const float* query = block.query(row / block.rows, row % block.rows);
      for (int d = 0; d < size; d += kLanes)
        store(queries_ + row * size + d, mul(load(query + d), splat(block.scale)));
    }
    std::fill_n(weighted_, rows * block.values.size, 0.0f);
    std::fill_n(maximum_, rows, kLowest);
    std::fill_n(total_, rows, 0.0f);
  }

  void attend(int head, const Tile& tile, Lookahead& nextKeys, Lookahead& nextValues) {
    const Cells keys = block_->keys.headsLater(head), values = block_->values.headsLater(head);
    for (int first = 0; first < block_->rows; first += kGroupRows) {
      withConstant<kGroupRows>(block_->rows - first, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        const int index = head * block_->rows + first;
        float decay[kRows];
        keys.withFormat([&](auto format) { score<kRows>(format, keys, tile, index, nextKeys); });
        for (int r = 0; r < kRows; ++r)
          decay[r] = softmax(tile, block_->masks[first + r], index + r, scores_[r]);
        values.withFormat([&](auto format) { weigh<kRows>(format, values, tile, index, decay, nextValues); });
      });
    }
  }

  // Fills the partial at(head, row) of every row, and then calls done(head, row).
  template <typename At, typename Done>
  void finish(At at, Done done) const {
    const int size = block_->values.size;
    for (int head = 0, index = 0; head < block_->heads; ++head) {
      for (int row = 0; row < block_->rows; ++row, ++index) {
        Partial& partial = at(head, row);
        partial = {maximum_[index], total_[index]};
        std::copy_n(weighted_ + index * size, size, partial.weighted());
        done(head, row);
      }
    }
  }

 private:
  // A head's cells lie far apart, so the hardware cannot foresee which to move up into the nearest cache.
  static KVCHAT_INLINE void warm(const Cells& cells, const Tile& tile, int current, int d, int dimensions) {
    const char* const cell = cells[tile.cells[unsigned(current + kCellsAhead) % kTileCells]];
    const int bytes = cells.quantized ? 1 : 2;
    for (int offset = d * bytes; offset < (d + dimensions) * bytes; offset += kCacheLine)
      prefetchNear(cell + offset);
  }

  template <int Rows, typename Format>
  KVCHAT_NOINLINE void score(Format, const Cells keys, const Tile& tile, int first, Lookahead& next) {
    Lookahead ahead = next;  // A copy can live in registers.
    const float* queries = queries_ + first * keys.size;
    for (int start = 0; start < tile.count; start += kLanes) {
      Vec products[Rows][kLanes];
      for (int c = 0; c < kLanes; c += 2) {
        const char* cells[2] = {keys[tile.cells[start + c]], keys[tile.cells[start + c + 1]]};
        ahead.request(2);
        for (int n = 0; n < 2; ++n) warm(keys, tile, start + c + n, 0, keys.size);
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
        store(scores_[r] + start, block_->cap == 0 ? scores : softCap(scores, block_->cap));
      }
    }
    next = ahead;
  }

  // Turns scores into weights, and returns the factor for what the row has summed so far.
  float softmax(const Tile& tile, const ggml_fp16_t* mask, int row, float* scores) {
    for (int c = 0; tile.masked && c < tile.count; ++c)
      scores[c] = withMask(scores[c], mask[tile.columns[c]]);
    std::fill(scores + tile.count, scores + roundUp(tile.count, kLanes), -INFINITY);
    const float previous = maximum_[row];
    Vec largest = splat(previous), total = splat(0);
    for (int c = 0; c < tile.count; c += kLanes) largest = larger(largest, load(scores + c));
    const float maximum = largestLane(largest);
    for (int c = 0; c < tile.count; c += kLanes) {
      const Vec weight = exponential(sub(load(scores + c), splat(maximum)));
      store(scores + c, weight);
      total = add(total, weight);
    }
    const float decay = maximum == previous ? 1.0f : expf(previous - maximum);
    maximum_[row] = maximum;
    total_[row] = total_[row] * decay + laneSum(total);
    return decay;
  }

  template <int Rows, typename Format>
  KVCHAT_NOINLINE void weigh(Format, const Cells values, const Tile& tile, int first, const float* decay,
                             Lookahead& next) {
    Lookahead ahead = next;
    // Memory is kept busy through all passes over the tile.
    const int passes = divideUp(values.size, kValueVectors * kLanes), cellsPerRequest = passes >= 4   ? 4
                                                                                        : passes >= 2 ? 2
                                                                                                      : 1;
    for (int d = 0; d < values.size; d += kValueVectors * kLanes) {
      withConstant<kValueVectors>((values.size - d) / kLanes, [&](auto vectors) {
        float* weighted = weighted_ + first * values.size + d;
        Vec sums[Rows][decltype(vectors)::value];
        forEachSum(sums, [&](Vec& sum, int r, int v) {
          sum = mul(load(weighted + r * values.size + v * kLanes), splat(decay[r]));
        });
        const auto value = [&](int c, int v) {
          if (v == 0 && (c & (cellsPerRequest - 1)) == 0) ahead.request(1);
          if (v == 0) warm(values, tile, c, d, vectors() * kLanes);
          return Format::at(values[tile.cells[c]], d + v * kLanes);
        };
        accumulate(sums, tile.count, value, [&](int r, int c) { return splat(scores_[r][c]); });
        forEachSum(sums,
                   [&](Vec& sum, int r, int v) { store(weighted + r * values.size + v * kLanes, sum); });
      });
    }
    next = ahead;
  }

  float *const queries_, *const weighted_;  // [head][row][dimension]
  const Block* block_;
  float maximum_[kMaxBlockRows], total_[kMaxBlockRows];
  alignas(kCacheLine) float scores_[kGroupRows][kTileCells];
};

}  // namespace
