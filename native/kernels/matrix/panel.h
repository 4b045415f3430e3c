#pragma once

// A panel is kPanelRows rows of a weight matrix. Packed, its rows lie along the vector lanes, so that a
// product sums nothing across lanes, and it takes the same bytes as in the file: each field of a block is
// followed by that field of the next row. The field at byte `offset` of a row starts at offset × kPanelRows.

#include <algorithm>

#include "../integer_lanes.h"

namespace {

constexpr int kPanelVectors = 2;
constexpr int kPanelRows = kPanelVectors * kLanes;
// A product goes through a panel in slabs of this many columns.
constexpr int kSlabColumns = 256;

// One vector's rows of a packed panel, from some block on.
struct PackedRows {
  const char* blocks;
  int vector;

  KVCHAT_INLINE const char* field(int offset, int size) const {
    return blocks + offset * kPanelRows + vector * kLanes * size;
  }
  KVCHAT_INLINE PackedRows skip(int bytes) const { return {blocks + bytes * kPanelRows, vector}; }
  KVCHAT_INLINE Words word(int offset) const { return loadWords(field(offset, 4)); }
  KVCHAT_INLINE Words byte(int offset) const { return widenBytes(field(offset, 1)); }
  KVCHAT_INLINE Vec half(int offset) const { return load((const ggml_fp16_t*)field(offset, 2)); }
};

// Every format's block is a run of words, with at most one shorter field before or after it.
template <int Before, int WordBytes, int After>
struct BlockLayout {
  static constexpr int kBlockBytes = Before + WordBytes + After;

  // Packs `blocks` blocks of `count` rows. A ragged panel is filled up with its last row.
  // Meanwhile it can fetch as many bytes from `upcoming`.
  static void pack(const char* rows, size_t stride, int count, int blocks, char* packed,
                   const char* upcoming = nullptr) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const char* starts[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        starts[lane] = rows + std::min(vector * kLanes + lane, count - 1) * stride;
      const PackedRows target{packed, vector};
      for (int block = 0; block < blocks * kBlockBytes; block += kBlockBytes) {
        for (int done = 0; done < WordBytes; done += 16) {
          for (int line = 0; upcoming && line < kLinesPerStep; ++line, upcoming += kStride)
            prefetch(upcoming);
          // The last four words may overlap the ones before, which keeps the read inside the block.
          const int offset = block + Before + std::min(done, WordBytes - 16);
          Vec words[4];
          transpose([&](int lane) { return starts[lane] + offset; }, words);
          KVCHAT_UNROLL for (int i = 0; i < 4; ++i) store((float*)target.field(offset + 4 * i, 4), words[i]);
        }
        for (int lane = 0; kShortBytes > 0 && lane < kLanes; ++lane) {
          const int offset = block + kShortOffset;
          memcpy((char*)target.field(offset, kShortBytes) + lane * kShortBytes, starts[lane] + offset,
                 kShortBytes);
        }
      }
    }
  }

  // Gives one row of a packed panel as the file has it.
  static void restoreRow(const char* packed, int row, int blocks, char* out) {
    const auto copy = [&](int offset, int size) {
      memcpy(out + offset, packed + offset * kPanelRows + row * size, size);
    };
    for (int block = 0; block < blocks * kBlockBytes; block += kBlockBytes) {
      for (int done = 0; done < WordBytes; done += 4) copy(block + Before + done, 4);
      copy(block + kShortOffset, kShortBytes);
    }
  }

 private:
  static constexpr int kLinesPerStep = divideUp(kBlockBytes * kLanes, divideUp(WordBytes, 16) * kCacheLine);
  static constexpr int kStride = divideUp(kBlockBytes * kLanes, divideUp(WordBytes, 16) * kLinesPerStep);
  static constexpr int kShortBytes = Before + After, kShortOffset = After > 0 ? WordBytes : 0;
};

}  // namespace
