#pragma once

// The weight formats. A format only unpacks: it says where a slab's quants and scales lie.
//
//   weight = scale × (quant - kBias) - minimumScale × minimum
//
// A group is the columns that share a scale. A step is four of a group's columns: one word of quants.

#include "panel.h"

// For the tables of the non-linear formats.
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace {

// What the arithmetic depends on. Formats that agree on it share a micro-kernel.
template <int GroupColumns, int InputScaleColumns, int LargestQuant, bool HasMinimums = false>
struct Arithmetic {
  static constexpr int kGroupColumns = GroupColumns, kGroups = kSlabColumns / GroupColumns;
  static constexpr int kSteps = GroupColumns / 4;
  // Inputs are rounded to bytes in runs of the same length as in ggml's own kernels.
  // Shorter runs are slower, and take the results further from llama.cpp's.
  static constexpr int kInputScaleColumns = InputScaleColumns;
  static constexpr bool kHasMinimums = HasMinimums;
  using Dot = ByteDot<LargestQuant>;
};

// With VNNI the size of a quant makes no difference, so more formats agree.
#ifdef KVCHAT_VNNI
constexpr int quantsUpTo(int) { return 255; }
#else
constexpr int quantsUpTo(int largest) { return largest; }
#endif

// The bias that makes a signed byte into the quant that ByteDot wants.
constexpr int kByteBias = ByteDot<255>::kSignedWeights ? 0 : 128;

KVCHAT_INLINE Words nibbles(Words bytes, int which) {
  return bitAnd(shiftRight(bytes, 4 * which), splatByte(15));
}

// 16 bytes hold columns 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
KVCHAT_INLINE Words splitNibbles(PackedRows rows, int offset, int step) {
  return nibbles(rows.word(offset + step % 4 * 4), step / 4);
}

KVCHAT_INLINE Words decode(const int8_t* table, int bias, Words indices) {
  return lookUp(addBytes(splatTable(table), splatByte(bias)), indices);
}

// A scale from -32 to 31, from bits 0 to 3 of `low` and bits 4 and 5 of `high`.
KVCHAT_INLINE Vec centredSixBits(Words low, Words high) {
  return sub(toFloats(bitOr(bitAnd(low, splatWord(15)), bitAnd(high, splatWord(48)))), splat(32));
}

// Formats with a block, and so a scale of its own, for every 32 columns.
template <int ScaleBytes, int QuantBytes, int Bias, int LargestQuant>
struct SmallBlocks : BlockLayout<ScaleBytes, QuantBytes, 0> {
  using Math = Arithmetic<32, 32, quantsUpTo(LargestQuant)>;
  static constexpr int kBlockColumns = 32, kBias = Bias;

  static KVCHAT_INLINE PackedRows block(PackedRows slab, unsigned group) {
    return slab.skip(group * (ScaleBytes + QuantBytes));
  }
  static KVCHAT_INLINE Vec scale(PackedRows slab, unsigned group) { return block(slab, group).half(0); }
};

struct Q4_0 : SmallBlocks<2, 16, 8, 15> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    return splitNibbles(block(slab, group), offsetof(block_q4_0, qs), step);
  }
};

// "Q4_K_M" files hold this where a width is no multiple of 256.
struct Q5_0 : SmallBlocks<2, 20, 16, 31> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    const PackedRows rows = block(slab, group);
    const Words fifthBits = bitAnd(shiftRight(rows.word(offsetof(block_q5_0, qh)), 4 * step), splatWord(15));
    // The product has bit i of the four at bit 4 of byte i.
    const Words spread = bitAnd(mulWords(fifthBits, splatWord(0x02040810)), splatByte(16));
    return bitOr(splitNibbles(rows, offsetof(block_q5_0, qs), step), spread);
  }
};

struct Q8_0 : SmallBlocks<2, 32, kByteBias, 255> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    return bitXor(block(slab, group).word(offsetof(block_q8_0, qs) + 4 * step), splatByte(kBias));
  }
};

// "IQ4_XS" files hold this where a width is no multiple of 256.
struct IQ4_NL : SmallBlocks<2, 16, kByteBias, 255> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    return decode(kvalues_iq4nl, kBias, splitNibbles(block(slab, group), offsetof(block_iq4_nl, qs), step));
  }
};

struct MXFP4 : SmallBlocks<1, 16, 12, 31> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    return decode(kvalues_mxfp4, kBias, splitNibbles(block(slab, group), offsetof(block_mxfp4, qs), step));
  }
  // The byte is a float's exponent, and ggml's table holds the values doubled.
  static KVCHAT_INLINE Vec scale(PackedRows slab, unsigned group) {
    return mul(asFloats(shiftLeft(block(slab, group).byte(0), 23)), splat(0.5f));
  }
};

// Q4_K and Q5_K begin alike: two halves, then a scale and a minimum of 6 bits for each of 8 groups.
template <typename Block, int LargestQuant>
struct WithMinimums : BlockLayout<0, sizeof(Block), 0> {
  using Math = Arithmetic<32, 256, quantsUpTo(LargestQuant), true>;
  static constexpr int kBlockColumns = 256, kBias = 0;

  static KVCHAT_INLINE Words lowBits(PackedRows slab, unsigned group, int step) {
    return nibbles(slab.word(offsetof(Block, qs) + group / 2 * 32 + 4 * step), group % 2);
  }
  static KVCHAT_INLINE Vec scale(PackedRows slab, unsigned group) {
    const Words scales = bitAnd(shiftRight(sixBitBytes(slab, 0, group / 4), group % 4 * 8), splatWord(255));
    return mul(toFloats(scales), lowHalves(slab.word(0)));
  }
  static KVCHAT_INLINE Vec minimumScale(PackedRows slab) { return lowHalves(shiftRight(slab.word(0), 16)); }
  // Two minimums as 16-bit integers: see kMinimumPairs.
  static KVCHAT_INLINE Words minimums(PackedRows slab, unsigned pair) {
    return bitAnd(shiftRight(sixBitBytes(slab, 1, pair / 2), pair % 2 * 8), splatWord(0x00ff00ff));
  }

 private:
  // The scales (field 0) or minimums (field 1) of the first or last four groups, a byte each.
  static KVCHAT_INLINE Words sixBitBytes(PackedRows slab, int field, int half) {
    const Words first = slab.word(offsetof(Block, scales) + 4 * field);
    if (half == 0) return bitAnd(first, splatByte(63));
    return bitOr(nibbles(slab.word(offsetof(Block, scales) + 8), field),
                 bitAnd(shiftRight(first, 2), splatByte(48)));
  }
};

// The groups whose minimums share a word.
constexpr int kMinimumPairs[4][2] = {{0, 2}, {1, 3}, {4, 6}, {5, 7}};

struct Q4_K : WithMinimums<block_q4_K, 15> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    return lowBits(slab, group, step);
  }
};

struct Q5_K : WithMinimums<block_q5_K, 31> {
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    const Words fifthBits = moveBits(slab.word(offsetof(block_q5_K, qh) + 4 * step), group, 4);
    return bitOr(lowBits(slab, group, step), bitAnd(fifthBits, splatByte(16)));
  }
};

struct Q6_K : BlockLayout<0, offsetof(block_q6_K, d), 2> {
  using Math = Arithmetic<16, 256, quantsUpTo(63)>;
  static constexpr int kBlockColumns = 256, kBias = 32;

  // Each half of the block has 64 bytes of nibbles and 32 bytes of high bits.
  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    const int half = group / 8, quarter = group % 8 / 2;
    const Words low = slab.word(offsetof(block_q6_K, ql) + 64 * half + group % 4 * 16 + 4 * step);
    const Words high = slab.word(offsetof(block_q6_K, qh) + 32 * half + group % 2 * 16 + 4 * step);
    return bitOr(nibbles(low, quarter / 2), bitAnd(moveBits(high, 2 * quarter, 4), splatByte(48)));
  }
  static KVCHAT_INLINE Vec scale(PackedRows slab, unsigned group) {
    const Words four = slab.word(offsetof(block_q6_K, scales) + group / 4 * 4);
    return mul(toFloats(signedTopByte(shiftLeft(four, 24 - group % 4 * 8))),
               slab.half(offsetof(block_q6_K, d)));
  }
};

struct Q3_K : BlockLayout<0, offsetof(block_q3_K, d), 2> {
  using Math = Arithmetic<16, 256, quantsUpTo(7)>;
  static constexpr int kBlockColumns = 256, kBias = 4;

  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    const int column = group % 2 * 16 + 4 * step;
    const Words low =
        shiftRight(slab.word(offsetof(block_q3_K, qs) + group / 8 * 32 + column), group % 8 / 2 * 2);
    const Words high = moveBits(slab.word(offsetof(block_q3_K, hmask) + column), group / 2, 2);
    return bitOr(bitAnd(low, splatByte(3)), bitAnd(high, splatByte(4)));
  }
  // Two words hold the low nibbles of the groups' scales, and a third their two high bits.
  static KVCHAT_INLINE Vec scale(PackedRows slab, unsigned group) {
    const int byte = group % 4 * 8;
    const Words low =
        shiftRight(slab.word(offsetof(block_q3_K, scales) + group % 8 / 4 * 4), byte + group / 8 * 4);
    const Words high = moveBits(slab.word(offsetof(block_q3_K, scales) + 8), byte + group / 4 * 2, 4);
    return mul(centredSixBits(low, high), slab.half(offsetof(block_q3_K, d)));
  }
};

struct IQ4_XS : BlockLayout<0, sizeof(block_iq4_xs), 0> {
  using Math = Arithmetic<32, 256, 255>;
  static constexpr int kBlockColumns = 256, kBias = kByteBias;

  static KVCHAT_INLINE Words quants(PackedRows slab, unsigned group, int step) {
    return decode(kvalues_iq4nl, kBias, splitNibbles(slab, offsetof(block_iq4_xs, qs) + 16 * group, step));
  }
  // The first word holds the block's scale, and then the two high bits of each group's.
  static KVCHAT_INLINE Vec scale(PackedRows slab, unsigned group) {
    const Words low = shiftRight(slab.word(offsetof(block_iq4_xs, scales_l)), 4 * group);
    return mul(centredSixBits(low, moveBits(slab.word(0), 16 + 2 * group, 4)), lowHalves(slab.word(0)));
  }
};

// Calls visit(Format()), or returns false for a type that has no format here.
template <typename Visit>
bool withFormat(ggml_type type, Visit visit) {
  switch (type) {
    case GGML_TYPE_Q4_0:
      return visit(Q4_0()), true;
    case GGML_TYPE_Q5_0:
      return visit(Q5_0()), true;
    case GGML_TYPE_Q8_0:
      return visit(Q8_0()), true;
    case GGML_TYPE_IQ4_NL:
      return visit(IQ4_NL()), true;
    case GGML_TYPE_MXFP4:
      return visit(MXFP4()), true;
    case GGML_TYPE_Q3_K:
      return visit(Q3_K()), true;
    case GGML_TYPE_Q4_K:
      return visit(Q4_K()), true;
    case GGML_TYPE_Q5_K:
      return visit(Q5_K()), true;
    case GGML_TYPE_Q6_K:
      return visit(Q6_K()), true;
    case GGML_TYPE_IQ4_XS:
      return visit(IQ4_XS()), true;
    default:
      return false;
  }
}

inline bool hasFormat(ggml_type type) {
  return withFormat(type, [](auto) {});
}

}  // namespace
