#pragma once

// One slab of a panel times a few tokens, with the sums in registers. This is the only inner loop.

#include "../work.h"
#include "inputs.h"

namespace {

#ifdef KVCHAT_VNNI
constexpr int kRegisterTokens = kRegisters == 32 ? 6 : 5;
#else
constexpr int kRegisterTokens = kRegisters == 32 ? 6 : 4;
#endif

// A slab that is unpacked as it is multiplied: best when few tokens use it.
template <typename Format>
struct PackedSlab {
  using Math = typename Format::Math;
  const char* blocks;

  KVCHAT_INLINE Words quants(int v, unsigned group, int step) const {
    return Format::quants({blocks, v}, group, step);
  }
  KVCHAT_INLINE Vec scale(int v, unsigned group) const { return Format::scale({blocks, v}, group); }
  KVCHAT_INLINE Words minimums(int v, unsigned pair) const { return Format::minimums({blocks, v}, pair); }
  KVCHAT_INLINE Vec minimumScale(int v) const { return Format::minimumScale({blocks, v}); }
};

// A slab as an earlier pass has unpacked it, in the nearest cache.
template <typename SlabMath>
struct UnpackedSlab {
  using Math = SlabMath;
  struct Store {
    Words quants[Math::kGroups][Math::kSteps][kPanelVectors], minimums[4][kPanelVectors];
    Vec scales[Math::kGroups][kPanelVectors], minimumScales[kPanelVectors];
  };
  const Store* kept;

  KVCHAT_INLINE Words quants(int v, unsigned group, int step) const { return kept->quants[group][step][v]; }
  KVCHAT_INLINE Vec scale(int v, unsigned group) const { return kept->scales[group][v]; }
  KVCHAT_INLINE Words minimums(int v, unsigned pair) const { return kept->minimums[pair][v]; }
  KVCHAT_INLINE Vec minimumScale(int v) const { return kept->minimumScales[v]; }
};

// The first of several passes keeps what it unpacks. The multiplications hide that work.
template <typename Format>
struct UnpackingSlab {
  using Math = typename Format::Math;
  PackedSlab<Format> packed;
  typename UnpackedSlab<Math>::Store* kept;

  KVCHAT_INLINE Words quants(int v, unsigned group, int step) const {
    return kept->quants[group][step][v] = packed.quants(v, group, step);
  }
  KVCHAT_INLINE Vec scale(int v, unsigned group) const {
    return kept->scales[group][v] = packed.scale(v, group);
  }
  KVCHAT_INLINE Words minimums(int v, unsigned pair) const {
    return kept->minimums[pair][v] = packed.minimums(v, pair);
  }
  KVCHAT_INLINE Vec minimumScale(int v) const { return kept->minimumScales[v] = packed.minimumScale(v); }
};

// Weights to fetch from memory meanwhile. A few lines for each group keep both memory and arithmetic busy.
struct Lookahead {
  const char* start;
  int bytesPerGroup;
};

using PanelSums = Vec[kPanelVectors];

// The whole-number products of one group, for each token and row.
template <int Tokens, typename Slab, typename Math>
KVCHAT_INLINE void sumGroup(Slab slab, size_t group, const Input<Math>* const* x,
                            Words (&sums)[Tokens][kPanelVectors]) {
  using Dot = typename Math::Dot;
  constexpr int kRunSteps = std::min(Math::kSteps, Dot::kSteps);
  forEachSum(sums,
             [&](Words& sum, int t, int) { sum = splatWord(Math::kHasMinimums ? 0 : x[t]->starts[group]); });
  KVCHAT_UNROLL for (int first = 0; first < Math::kSteps; first += kRunSteps) {
    Words runs[Tokens][kPanelVectors];
    forEachSum(runs, [&](Words& run, int t, int v) { run = Dot::begin(sums[t][v]); });
    KVCHAT_UNROLL for (int step = first; step < first + kRunSteps; ++step) {
      Words weights[kPanelVectors];
      KVCHAT_UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = slab.quants(v, group, step);
      forEachSum(runs, [&](Words& run, int t, int v) {
        run = Dot::add(run, weights[v], splatWordAt(x[t]->quants + group * Math::kGroupColumns + 4 * step));
      });
    }
    forEachSum(sums, [&](Words& sum, int t, int v) { sum = Dot::finish(sum, runs[t][v]); });
  }
}

// Takes what the groups' minimums amount to from each token's total.
template <int Tokens, typename Slab, typename Math>
KVCHAT_INLINE void subtractMinimums(Slab slab, const Input<Math>* const* x, PanelSums (&totals)[Tokens]) {
  KVCHAT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const Vec scale = sub(splat(0), slab.minimumScale(v));
    Words minimums[4];
    KVCHAT_UNROLL for (int pair = 0; pair < 4; ++pair) minimums[pair] = slab.minimums(v, pair);
    KVCHAT_UNROLL for (int t = 0; t < Tokens; ++t) {
      Words sum = splatWord(0);
      KVCHAT_UNROLL for (int pair = 0; pair < 4; ++pair) {
        sum = mulAdd(sum, minimums[pair], splatWordAt(x[t]->sums[pair]));
      }
      totals[t][v] = mulAdd(totals[t][v], toFloats(sum), scale);
    }
  }
}

// Adds the products of the slab with inputs[which[0]], inputs[which[1]], … to `out`.
template <int Tokens, typename Slab, typename Math = typename Slab::Math>
KVCHAT_NOINLINE void multiply(Slab slab, size_t groups, const Input<Math>* inputs, const int32_t* which,
                              PanelSums* out, Lookahead ahead) {
  // The inputs have a scale for each group, or else one for the slab.
  constexpr bool kScalesByGroup = Input<Math>::kScales > 1;
  constexpr int kInputLines = divideUp(Tokens * sizeof(Input<Math>), Math::kGroups * kCacheLine);
  const Input<Math>* x[Tokens];
  KVCHAT_UNROLL for (int t = 0; t < Tokens; ++t) x[t] = inputs + which[t];
  PanelSums totals[Tokens];
  forEachSum(totals, [&](Vec& total, int t, int v) { total = kScalesByGroup ? out[t][v] : splat(0); });

  KVCHAT_NO_UNROLL for (size_t group = 0; group < groups; ++group) {
    const char* const upcoming = ahead.start + group * ahead.bytesPerGroup;
    for (int offset = 0; offset < ahead.bytesPerGroup; offset += kCacheLine) prefetch(upcoming + offset);
    // The inputs of the next pass.
    KVCHAT_UNROLL for (int line = 0; line < kInputLines; ++line) {
      prefetchNear((const char*)(x[Tokens - 1] + 1) + (group * kInputLines + line) * kCacheLine);
    }
    Words sums[Tokens][kPanelVectors];
    sumGroup(slab, group, x, sums);
    PanelSums scales;
    KVCHAT_UNROLL for (int v = 0; v < kPanelVectors; ++v) scales[v] = slab.scale(v, group);
    forEachSum(totals, [&](Vec& total, int t, int v) {
      const Vec scale = kScalesByGroup ? mul(scales[v], splat(x[t]->scales[group])) : scales[v];
      total = mulAdd(total, toFloats(sums[t][v]), scale);
    });
  }
  if constexpr (Math::kHasMinimums) subtractMinimums(slab, x, totals);
  forEachSum(totals, [&](Vec& total, int t, int v) {
    out[t][v] = kScalesByGroup ? total : mulAdd(out[t][v], total, splat(x[t]->scales[0]));
  });
}

}  // namespace
