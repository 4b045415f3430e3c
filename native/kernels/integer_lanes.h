#pragma once

// The integer half of the vector layer, for x86. A lane is a word of 32 bits, which holds one integer, two
// 16-bit integers or four bytes.

#include "lanes.h"

#if (defined(KVCHAT_AVX512) && defined(__AVX512BW__)) || defined(KVCHAT_AVX2)
#define KVCHAT_HAS_INTEGER_LANES

#ifdef KVCHAT_AVX512
#define KVCHAT_X86_BITS(name) _mm512_##name##_si512
#else
#define KVCHAT_X86_BITS(name) _mm256_##name##_si256
#endif

#if defined(KVCHAT_AVX512) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)
#define KVCHAT_VNNI
#endif

// sum = name(sum, a, b). Given the intrinsics, GCC keeps a loop's sums in memory, which halves its speed.
#if defined(__GNUC__) && !defined(__clang__) && defined(KVCHAT_AVX512)
#define KVCHAT_DOT(name, sum, a, b) asm("vp" #name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__GNUC__) && !defined(__clang__)
#define KVCHAT_DOT(name, sum, a, b) asm("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif defined(KVCHAT_AVX512)
#define KVCHAT_DOT(name, sum, a, b) sum = _mm512_##name##_epi32(sum, a, b)
#else
#define KVCHAT_DOT(name, sum, a, b) sum = _mm256_##name##_avx_epi32(sum, a, b)
#endif

namespace {

using Words = decltype(KVCHAT_X86_BITS(setzero)());

KVCHAT_INLINE Words splatWord(int32_t x) { return KVCHAT_X86(set1_epi32)(x); }
KVCHAT_INLINE Words splatByte(uint8_t x) { return KVCHAT_X86(set1_epi8)(x); }
KVCHAT_INLINE Words splatWordAt(const void* p) {
  int32_t word;
  memcpy(&word, p, sizeof word);
  return splatWord(word);
}
KVCHAT_INLINE Words loadWords(const void* p) { return KVCHAT_X86_BITS(loadu)((const Words*)p); }
KVCHAT_INLINE void storeWords(void* p, Words v) { KVCHAT_X86_BITS(storeu)((Words*)p, v); }
KVCHAT_INLINE Words addWords(Words a, Words b) { return KVCHAT_X86(add_epi32)(a, b); }
KVCHAT_INLINE Words mulWords(Words a, Words b) { return KVCHAT_X86(mullo_epi32)(a, b); }
KVCHAT_INLINE Words bitAnd(Words a, Words b) { return KVCHAT_X86_BITS(and)(a, b); }
KVCHAT_INLINE Words bitOr(Words a, Words b) { return KVCHAT_X86_BITS(or)(a, b); }
KVCHAT_INLINE Words bitXor(Words a, Words b) { return KVCHAT_X86_BITS(xor)(a, b); }
KVCHAT_INLINE Words shiftLeft(Words v, int bits) { return KVCHAT_X86(sllv_epi32)(v, splatWord(bits)); }
KVCHAT_INLINE Words shiftRight(Words v, int bits) { return KVCHAT_X86(srlv_epi32)(v, splatWord(bits)); }
KVCHAT_INLINE Words signedTopByte(Words v) { return KVCHAT_X86(srai_epi32)(v, 24); }
KVCHAT_INLINE Words rounded(Vec v) { return KVCHAT_X86(cvtps_epi32)(v); }
KVCHAT_INLINE Vec toFloats(Words v) { return KVCHAT_X86(cvtepi32_ps)(v); }

#ifdef KVCHAT_AVX512

KVCHAT_INLINE Vec asFloats(Words v) { return _mm512_castsi512_ps(v); }
KVCHAT_INLINE Words widenBytes(const void* p) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p));
}
KVCHAT_INLINE Words splatTable(const void* p) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)p));
}
// The low 16 bits of each word, read as a half-precision float.
KVCHAT_INLINE Vec lowHalves(Words v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(v)); }
// Moves bit `from` of each word to bit `to`, with its neighbours. The caller masks the rest.
KVCHAT_INLINE Words moveBits(Words v, int from, int to) { return _mm512_rolv_epi32(v, splatWord(to - from)); }
// Where the packing instructions, which work on 128 bits at a time, leave consecutive words.
KVCHAT_INLINE Words packedOrder(Words v) {
  return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), v);
}
// The low 16 bits of each word of `low`, under those of `high`.
KVCHAT_INLINE Words pairUp(Words low, Words high) {
  return _mm512_mask_blend_epi16(0xaaaaaaaa, low, _mm512_slli_epi32(high, 16));
}
KVCHAT_INLINE Words withSignsOf(Words bytes, Words signs) {
  return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), splatWord(0), bytes);
}

#else

KVCHAT_INLINE Vec asFloats(Words v) { return _mm256_castsi256_ps(v); }
KVCHAT_INLINE Words widenBytes(const void* p) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p));
}
KVCHAT_INLINE Words splatTable(const void* p) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p));
}
KVCHAT_INLINE Vec lowHalves(Words v) {
  const Words low = bitAnd(v, splatWord(0xffff));
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
KVCHAT_INLINE Words moveBits(Words v, int from, int to) { return shiftLeft(shiftRight(v, from), to); }
KVCHAT_INLINE Words packedOrder(Words v) {
  return _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
KVCHAT_INLINE Words pairUp(Words low, Words high) {
  return _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa);
}
KVCHAT_INLINE Words withSignsOf(Words bytes, Words signs) { return _mm256_sign_epi8(bytes, signs); }

#endif

// Each byte of `indices`, from 0 to 15, becomes that entry of a table from splatTable.
KVCHAT_INLINE Words lookUp(Words table, Words indices) { return KVCHAT_X86(shuffle_epi8)(table, indices); }
KVCHAT_INLINE Words addBytes(Words a, Words b) { return KVCHAT_X86(add_epi8)(a, b); }

// The words of four vectors, in order, as signed bytes.
KVCHAT_INLINE Words narrowToBytes(const Words* v) {
  return packedOrder(
      KVCHAT_X86(packs_epi16)(KVCHAT_X86(packs_epi32)(v[0], v[1]), KVCHAT_X86(packs_epi32)(v[2], v[3])));
}

#ifdef KVCHAT_VNNI

// Adds to each word of `sum` the two products of the 16-bit integers of a and b.
KVCHAT_INLINE Words mulAdd(Words sum, Words a, Words b) {
  KVCHAT_DOT(dpwssd, sum, a, b);
  return sum;
}

// Sums products of weight bytes, unsigned and at most `Largest`, with signed bytes from -127 to 127.
// Each word gets the sum over its four bytes. `finish` is due after at most kSteps calls of `add`.
template <int Largest>
struct ByteDot {
  static constexpr bool kSignedWeights = false;
  static constexpr int kSteps = 8;
  static KVCHAT_INLINE Words begin(Words sum) { return sum; }
  static KVCHAT_INLINE Words add(Words run, Words weights, Words x) {
    KVCHAT_DOT(dpbusd, run, weights, x);
    return run;
  }
  static KVCHAT_INLINE Words finish(Words, Words run) { return run; }
};

#else

// GCC would otherwise put off a loop's additions, and run out of registers for the products.
KVCHAT_INLINE Words settled(Words sum) {
#ifdef __GNUC__
  asm("" : "+v"(sum));
#endif
  return sum;
}

KVCHAT_INLINE Words mulAdd(Words sum, Words a, Words b) {
  return settled(addWords(sum, KVCHAT_X86(madd_epi16)(a, b)));
}

// Without VNNI, products are summed in 16 bits for as long as they cannot overflow. Weights that fill a
// byte would overflow at once, so they stay signed and lend their signs to the other factor.
template <int Largest>
struct ByteDot {
  static constexpr int kRoom = INT16_MAX / (2 * 127 * Largest);
  static constexpr bool kSignedWeights = kRoom == 0;
  static constexpr int kSteps = kRoom >= 8 ? 8 : kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1;
  static KVCHAT_INLINE Words begin(Words) { return splatWord(0); }
  static KVCHAT_INLINE Words add(Words run, Words weights, Words x) {
    if constexpr (kSignedWeights) {
      return KVCHAT_X86(maddubs_epi16)(KVCHAT_X86(abs_epi8)(weights), withSignsOf(x, weights));
    } else {
      return settled(KVCHAT_X86(add_epi16)(run, KVCHAT_X86(maddubs_epi16)(weights, x)));
    }
  }
  static KVCHAT_INLINE Words finish(Words sum, Words run) { return mulAdd(sum, run, splatWord(0x10001)); }
};

#endif

}  // namespace

#endif
