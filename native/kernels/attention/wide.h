#pragma once

// For many rows: rows lie along the vector lanes, so keys need no transposing and the softmax no
// horizontal sums. Each tile is converted to operands once and then serves every strip of rows.

#include "block.h"
#include "operands.h"

namespace {

class WideLayout {
#if defined(KVCHAT_AVX2) && !defined(KVCHAT_VNNI)
  static constexpr int kStripVectors = 2;  // Each product needs a register of its own.
#else
  static constexpr int kStripVectors = 3;
#endif
  static constexpr int kStep = kRegisters / 4;  // Cells or dimensions held in registers at once.
  static constexpr int kMaxRowVectors = kMaxBlockRows / kLanes;
  // A key's lane holds dimensions that are kLanes apart; a value's lane, one dimension of neighbouring cells.
  static constexpr int kKeyChunk = kPerLane * kLanes;

 public:
  WideLayout(WorkBuffer& scratch, int keySize, int valueSize)
      : keyLanes_(roundUp(keySize, kKeyChunk) / kPerLane),
        valueSize_(valueSize),
        queries_(scratch.take<Operands>(kMaxRowVectors * keyLanes_)),
        weighted_(scratch.take<Vec>(kMaxRowVectors * valueSize)),
        floats_(scratch.take<Vec>(std::max(keySize, valueSize))),
        keys_(scratch.take<Operands>(kTileCells * keyLanes_ / kLanes)),
        values_(scratch.take<Operands>(kTileCells / kPerLane * valueSize / kLanes)),
        scores_(scratch.take<Vec>(kTileCells * kStripVectors)),
        weights_(scratch.take<Operands>(kTileCells / kPerLane * kStripVectors)) {}

  void begin(const Block& block) {
    block_ = &block;
    rowVectors_ = divideUp(block.rows, kLanes);
    const int vectors = block.heads * rowVectors_;
    std::fill_n(weighted_, vectors * valueSize_, splat(0));
    for (int v = 0; v < vectors; ++v) {
      maximum_[v] = splat(kLowest);
      total_[v] = splat(0);
      convertQueries(v);
    }
  }

  void attend(int head, const Tile& tile, Lookahead& nextKeys, Lookahead& nextValues) {
    const int cells = roundUp(tile.count, kStep), strips = divideUp(rowVectors_, kStripVectors);
    convertKeys(block_->keys.headsLater(head), tile, cells);
    convertValues(block_->values.headsLater(head), tile, cells);
    for (int strip = 0; strip < strips; ++strip) {
      const int first = rowVectors_ * strip / strips, end = rowVectors_ * (strip + 1) / strips;
      withConstant<kStripVectors>(end - first, [&](auto vectors) {
        const int v = head * rowVectors_ + first;
        score<vectors()>(v, cells, nextKeys, divideUp(kStep, strips));
        hide(tile, cells, first * kLanes, vectors());
        weigh<vectors()>(v, cells, nextValues, divideUp(kTileCells * kStep, valueSize_ * strips));
      });
    }
  }

  // Fills the partial at(head, row) of every row, and then calls done(head, row).
  template <typename At, typename Done>
  void finish(At at, Done done) const {
    for (int head = 0; head < block_->heads; ++head) {
      for (int first = 0; first < block_->rows; first += 4) {
        const int v = head * rowVectors_ + first / kLanes, lane = first % kLanes;
        const int count = std::min(4, block_->rows - first);
        for (int d = 0; d < valueSize_; d += kLanes) {
          Vec rows[4];
          transpose([&](int i) { return (const float*)(weighted_ + v * valueSize_ + d + i) + lane; }, rows);
          for (int i = 0; i < count; ++i) store(at(head, first + i).weighted() + d, rows[i]);
        }
        for (int i = 0; i < count; ++i) {
          at(head, first + i).maximum = ((const float*)(maximum_ + v))[lane + i];
          at(head, first + i).total = ((const float*)(total_ + v))[lane + i];
          done(head, first + i);
        }
      }
    }
  }

 private:
  void convertQueries(int v) {
    const int size = block_->keys.size;
    const float* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      rows[lane] =
          block_->query(v / rowVectors_, std::min(v % rowVectors_ * kLanes + lane, block_->rows - 1));
    Vec dimensions[kMaxHeadSize], squares = splat(0);
    for (int d = 0; d < size; d += 4) transpose([&](int lane) { return rows[lane] + d; }, dimensions + d);
    for (int d = 0; d < size; ++d) squares = mulAdd(squares, dimensions[d], dimensions[d]);
    std::fill(dimensions + size, dimensions + keyLanes_ * kPerLane, splat(0));
    const Vec unit = unitFor(squareRoot(squares)), factor = divide(splat(1), unit);
    queryUnits_[v] = scaled(splat(block_->scale), unit);
    for (int lane = 0; lane < keyLanes_; ++lane) {
      const Vec* first = dimensions + lane / kLanes * kKeyChunk + lane % kLanes;
      queries_[v * keyLanes_ + lane] = toOperands([&](int i) { return scaled(first[i * kLanes], factor); });
    }
  }

  // Reads kLanes cells at a time into `floats_`, and finds their units. Then visit(at, c) makes operands of
  // cell c, whose scaled vectors are at(c, 0), at(c, 1), …
  template <typename Visit>
  KVCHAT_INLINE void convert(const Cells source, const Tile& tile, int cells, int step, float* units,
                             Visit visit) {
    const int vectors = source.size / kLanes;
    Vec* const floats = floats_;
    for (int first = 0; first < cells; first += kLanes) {
      Vec squares[kLanes];
      source.withFormat([&](auto format) {
        for (int c = 0; c < kLanes; c += 4) {
          const char* cell[4];
          Vec sums[4][1];
          forEachSum(sums, [&](Vec& sum, int n, int) {
            sum = splat(0), cell[n] = source[tile.cells[first + c + n]];
          });
          for (int v = 0; v < vectors; ++v) {
            forEachSum(sums, [&](Vec& sum, int n, int) {
              const Vec x = floats[v * kLanes + c + n] = format.at(cell[n], v * kLanes);
              if (kNeedsScaling) sum = mulAdd(sum, x, x);
            });
          }
          forEachSum(sums, [&](Vec& sum, int n, int) { squares[c + n] = sum; });
        }
      });
      float factors[kLanes];
      const Vec unit = unitFor(squareRoot(laneSums(squares)));
      store(units + first, unit);
      store(factors, divide(splat(1), unit));
      const auto at = [&](int c, int v) { return scaled(floats[v * kLanes + c], splat(factors[c])); };
      for (int c = 0; c < kLanes; c += step) visit(at, c);
    }
  }

  KVCHAT_NOINLINE void convertKeys(const Cells source, const Tile& tile, int cells) {
    Operands* out = keys_;
    convert(source, tile, cells, 1, keyUnits_, [&, vectors = source.size / kLanes](auto at, int c) {
      int v = 0;
      for (; v + kPerLane <= vectors; v += kPerLane) *out++ = toOperands([&](int i) { return at(c, v + i); });
      if (v < vectors) *out++ = toOperands([&](int i) { return i == 0 ? at(c, v) : splat(0); });
    });
  }

  KVCHAT_NOINLINE void convertValues(const Cells source, const Tile& tile, int cells) {
    Operands* out = values_;
    convert(source, tile, cells, kPerLane, valueUnits_, [&, vectors = source.size / kLanes](auto at, int c) {
      for (int v = 0; v < vectors; ++v) *out++ = toOperands([&](int i) { return at(c + i, v); });
    });
  }

  template <int Vectors>
  KVCHAT_NOINLINE void score(int firstVector, int cells, Lookahead& next, int pieces) {
    const int lanes = keyLanes_;
    const Operands* const queries = queries_ + firstVector * lanes;
    Vec* const scores = scores_;
    for (int c = 0; c < cells; c += kStep) {
      next.request(pieces);
      const Operands* keys = keys_ + c * lanes / kLanes;
      Operands sums[kStep][Vectors];
      forEachSum(sums, [](Operands& sum, int, int) { sum = noOperands(); });
      accumulate(
          sums, lanes, [=](int d, int v) { return queries[v * lanes + d]; },
          [=](int n, int d) { return splatLane(keys, n * lanes + d); });
      forEachSum(sums, [&](Operands& sum, int n, int v) {
        scores[(c + n) * Vectors + v] =
            scaled(mul(toFloats(sum), queryUnits_[firstVector + v]), splat(keyUnits_[c + n]));
      });
    }
    for (int i = 0; block_->cap != 0 && i < cells * Vectors; ++i) scores[i] = softCap(scores[i], block_->cap);
  }

  // Adds the mask, and hides the cells that only fill up the tile.
  void hide(const Tile& tile, int cells, int firstRow, int vectors) {
    std::fill(scores_ + tile.count * vectors, scores_ + cells * vectors, splat(-INFINITY));
    const int width = vectors * kLanes;
    for (int row = firstRow; tile.masked && row < std::min(firstRow + width, block_->rows); ++row) {
      const ggml_fp16_t* mask = block_->masks[row];
      float* column = (float*)scores_ + (row - firstRow);
      for (int c = 0; c < tile.count; ++c) {
        const ggml_fp16_t bias = mask[tile.columns[c]];
        if (bias != 0) column[c * width] = withMask(column[c * width], bias);
      }
    }
  }

  // Turns scores into weights. Gives their unit, and the factor for what the rows have summed so far.
  template <int Vectors>
  KVCHAT_INLINE void softmax(int firstVector, int cells, Vec* units, Vec* decay) {
    Vec* const scores = scores_;
    Operands* const weights = weights_;
    Vec maximum[Vectors], total[Vectors], sum[Vectors], factor[Vectors];
    const auto forEachScore = [&](int step, auto visit) {
      for (int c = 0; c < cells; c += step) {
        KVCHAT_UNROLL for (int v = 0; v < Vectors; ++v) visit(scores + c * Vectors + v, c, v);
      }
    };
    for (int v = 0; v < Vectors; ++v) maximum[v] = maximum_[firstVector + v], total[v] = sum[v] = splat(0);
    forEachScore(1, [&](Vec* score, int, int v) { maximum[v] = larger(maximum[v], *score); });
    forEachScore(1, [&](Vec* score, int c, int v) {
      const Vec weight = exponential(sub(*score, maximum[v]));
      total[v] = add(total[v], weight);
      // The weight takes over the unit of its value, so that the values of a tile can be summed as they are.
      sum[v] = add(sum[v], *score = scaled(weight, splat(valueUnits_[c])));
    });
    for (int v = 0; v < Vectors; ++v) {
      decay[v] = exponential(sub(maximum_[firstVector + v], maximum[v]));
      maximum_[firstVector + v] = maximum[v];
      total_[firstVector + v] = mulAdd(total[v], total_[firstVector + v], decay[v]);
      units[v] = unitFor(sum[v]);
      factor[v] = divide(splat(1), units[v]);
    }
    forEachScore(kPerLane, [&](Vec* score, int c, int v) {
      weights[c / kPerLane * Vectors + v] =
          toOperands([&](int i) { return scaled(score[i * Vectors], factor[v]); });
    });
  }

  template <int Vectors>
  KVCHAT_NOINLINE void weigh(int firstVector, int cells, Lookahead& next, int pieces) {
    Vec units[Vectors], decay[Vectors];
    softmax<Vectors>(firstVector, cells, units, decay);
    const int size = valueSize_;
    const Operands *const weights = weights_, *const values = values_;
    Vec* const weighted = weighted_ + firstVector * size;
    for (int d = 0; d < size; d += kStep) {
      next.request(pieces);
      Operands sums[kStep][Vectors];
      forEachSum(sums, [](Operands& sum, int, int) { sum = noOperands(); });
      accumulate(
          sums, cells / kPerLane, [=](int c, int v) { return weights[c * Vectors + v]; },
          [=](int n, int c) { return splatLane(values, c * size + d + n); });
      forEachSum(sums, [&](Operands& sum, int n, int v) {
        Vec& soFar = weighted[v * size + d + n];
        soFar = mulAdd(scaled(toFloats(sum), units[v]), soFar, decay[v]);
      });
    }
  }

  const int keyLanes_, valueSize_;
  Operands* const queries_;  // [head][vector of rows][key lane]
  Vec* const weighted_;      // [head][vector of rows][dimension]
  Vec* const floats_;        // [vector of dimensions][cell], for kLanes cells
  Operands *const keys_, *const values_;
  Vec* const scores_;  // [cell][vector of rows], for one strip
  Operands* const weights_;
  const Block* block_;
  int rowVectors_;
  Vec maximum_[kMaxRowVectors], total_[kMaxRowVectors], queryUnits_[kMaxRowVectors];
  float keyUnits_[kTileCells] = {}, valueUnits_[kTileCells] = {};
};

}  // namespace
