#pragma once

#include "formats.h"

namespace {

// A slab's columns of one token, rounded to bytes.
template <typename Math>
struct alignas(16) Input {
  static constexpr int kScales = kSlabColumns / Math::kInputScaleColumns;

  int8_t quants[kSlabColumns];
  union {
    // What a group's sum starts from, to cancel the format's bias: -bias × the sum of its quants.
    int32_t starts[Math::kHasMinimums ? 1 : Math::kGroups];
    // Or, to multiply the format's minimums by, the sums of the groups in kMinimumPairs.
    int16_t sums[4][2];
  };
  float scales[kScales];

  // `columns` is a multiple of 32.
  void round(const float* values, int columns, int bias) {
    constexpr int kScaleVectors = Math::kInputScaleColumns / kLanes,
                  kGroupVectors = Math::kGroupColumns / kLanes;
    constexpr int kVectors = kSlabColumns / kLanes, kSums = roundUp(Math::kGroups, kLanes);
    Words whole[kVectors];
    const int vectors = columns / kLanes;
    for (int first = 0; first < vectors; first += kScaleVectors) {
      Vec magnitudes = splat(0);
      for (int v = first; v < first + kScaleVectors; ++v)
        magnitudes = larger(magnitudes, magnitude(load(values + v * kLanes)));
      const float largest = largestLane(magnitudes);
      scales[first / kScaleVectors] = largest / 127;
      const Vec factor = splat(largest > kTooSmall ? 127 / largest : 0);
      for (int v = first; v < first + kScaleVectors; ++v)
        whole[v] = rounded(mul(load(values + v * kLanes), factor));
    }
    for (int v = vectors; v < kVectors; ++v) whole[v] = splatWord(0);
    KVCHAT_UNROLL for (int v = 0; v < kVectors; v += 4)
        storeWords(quants + v * kLanes, narrowToBytes(whole + v));

    Vec groups[kSums];
    KVCHAT_UNROLL for (int group = 0; group < kSums; ++group) {
      Words sum = splatWord(0);
      for (int v = 0; group < Math::kGroups && v < kGroupVectors; ++v)
        sum = addWords(sum, whole[group * kGroupVectors + v]);
      groups[group] = toFloats(sum);
    }
    int32_t totals[kSums];
    for (int first = 0; first < kSums; first += kLanes)
      storeWords(totals + first, rounded(laneSums(groups + first)));
    if constexpr (Math::kHasMinimums) {
      for (int i = 0; i < Math::kGroups; ++i) sums[i / 2][i % 2] = totals[kMinimumPairs[i / 2][i % 2]];
    } else {
      for (int group = 0; group < Math::kGroups; ++group) starts[group] = -bias * totals[group];
    }
  }

 private:
  // Below this, the factor would be infinite.
  static constexpr float kTooSmall = 1e-36f;
};

}  // namespace
