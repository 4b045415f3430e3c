#pragma once

// The numbers that the wide layout multiplies. x86 multiplies 16-bit integers twice as fast as floats, so
// there a lane holds two of those; elsewhere it holds one float.
//
// To fit them in 16 bits, a query, key or value is scaled to the length kUnit, and a row's weights within a
// tile to the sum kUnit. No sum of products can then pass kUnit², which fits in 32 bits, and the rounding
// is about that of the F16 in which the cache holds them.

#include "../integer_lanes.h"

namespace {

#ifdef KVCHAT_HAS_INTEGER_LANES

using Operands = Words;
constexpr int kPerLane = 2;
constexpr bool kNeedsScaling = true;

// From the vectors at(0) and at(1).
template <typename At>
KVCHAT_INLINE Operands toOperands(At at) {
  return pairUp(rounded(at(0)), rounded(at(1)));
}
KVCHAT_INLINE Operands noOperands() { return splatWord(0); }
KVCHAT_INLINE Operands splatLane(const Operands* vectors, int lane) {
  return splatWordAt((const int32_t*)vectors + lane);
}

#else

using Operands = Vec;
constexpr int kPerLane = 1;
constexpr bool kNeedsScaling = false;

template <typename At>
KVCHAT_INLINE Operands toOperands(At at) {
  return at(0);
}
KVCHAT_INLINE Operands noOperands() { return splat(0); }
KVCHAT_INLINE Operands splatLane(const Operands* vectors, int lane) {
  return splat(((const float*)vectors)[lane]);
}
KVCHAT_INLINE Vec toFloats(Operands sums) { return sums; }

#endif

// A little under 2^15, to leave room for rounding.
constexpr float kUnit = 32700;

// What a unit of the operands is worth, for a vector of this length or weights of this sum.
KVCHAT_INLINE Vec unitFor(Vec size) { return mul(larger(splat(1e-20f), size), splat(1 / kUnit)); }
KVCHAT_INLINE Vec scaled(Vec v, Vec factor) { return kNeedsScaling ? mul(v, factor) : v; }

}  // namespace
