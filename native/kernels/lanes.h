#pragma once

// The vector layer of the kernels. On x86, basic arithmetic comes from ggml; this adds, per
// instruction set, those that ggml has no portable name for.

#include <initializer_list>
#include <type_traits>

#include "ggml-cpu-impl.h"
#include "quants.h"
#include "simd-mappings.h"
#include "vec.h"

#if defined(__AVX512F__) && defined(__AVX512DQ__)
#define KVCHAT_AVX512
#define KVCHAT_X86(name) _mm512_##name
#elif defined(__AVX2__) && !defined(__AVX512F__) && \
    (defined(_MSC_VER) || (defined(__FMA__) && defined(__F16C__)))
#define KVCHAT_AVX2
#define KVCHAT_X86(name) _mm256_##name
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define KVCHAT_NEON
#endif

#if defined(KVCHAT_AVX512) || defined(KVCHAT_AVX2) || defined(KVCHAT_NEON)
#define KVCHAT_HAS_LANES

#ifdef _MSC_VER
#define KVCHAT_INLINE __forceinline
#define KVCHAT_NOINLINE __declspec(noinline)
#define KVCHAT_UNROLL
#define KVCHAT_NO_UNROLL
#else
#define KVCHAT_INLINE inline __attribute__((always_inline))
#define KVCHAT_NOINLINE __attribute__((noinline))
#define KVCHAT_UNROLL _Pragma("GCC unroll 16")
#define KVCHAT_NO_UNROLL _Pragma("GCC unroll 1")
#endif

// Internal linkage: each CPU variant of ggml compiles its own copy with other instructions.
namespace {

#ifndef KVCHAT_NEON

using Vec = GGML_F32_VEC;
constexpr int kLanes = GGML_F32_EPR;

KVCHAT_INLINE Vec splat(float x) { return GGML_F32_VEC_SET1(x); }
KVCHAT_INLINE Vec load(const float* p) { return GGML_F32_VEC_LOAD(p); }
KVCHAT_INLINE void store(float* p, Vec v) { GGML_F32_VEC_STORE(p, v); }
KVCHAT_INLINE Vec add(Vec a, Vec b) { return GGML_F32_VEC_ADD(a, b); }
KVCHAT_INLINE Vec mul(Vec a, Vec b) { return GGML_F32_VEC_MUL(a, b); }
KVCHAT_INLINE Vec mulAdd(Vec sum, Vec a, Vec b) { return GGML_F32_VEC_FMA(sum, a, b); }
KVCHAT_INLINE Vec sub(Vec a, Vec b) { return KVCHAT_X86(sub_ps)(a, b); }
KVCHAT_INLINE Vec divide(Vec a, Vec b) { return KVCHAT_X86(div_ps)(a, b); }
KVCHAT_INLINE Vec larger(Vec a, Vec b) { return KVCHAT_X86(max_ps)(a, b); }
KVCHAT_INLINE Vec squareRoot(Vec v) { return KVCHAT_X86(sqrt_ps)(v); }
// In each four lanes: the first two of a and of b, or the last two, taking turns.
KVCHAT_INLINE Vec zipLow(Vec a, Vec b) { return KVCHAT_X86(unpacklo_ps)(a, b); }
KVCHAT_INLINE Vec zipHigh(Vec a, Vec b) { return KVCHAT_X86(unpackhi_ps)(a, b); }

#endif

#if defined(KVCHAT_AVX512)

constexpr int kRegisters = 32;
// Four floats from each of the addresses at(0), at(1), …
template <typename At>
KVCHAT_INLINE Vec loadQuads(At at) {
  const auto quad = [&](int i) { return _mm_castsi128_ps(_mm_loadu_si128((const __m128i*)at(i))); };
  const Vec two = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(two, quad(2), 2), quad(3), 3);
}
KVCHAT_INLINE Vec load(const ggml_fp16_t* p) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p));
}
KVCHAT_INLINE Vec load(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
}
// Moves the low 9 bits of each lane to where a float has its exponent.
KVCHAT_INLINE Vec toExponent(Vec v) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23));
}
KVCHAT_INLINE float largestLane(Vec v) { return _mm512_reduce_max_ps(v); }
KVCHAT_INLINE float laneSum(Vec v) { return _mm512_reduce_add_ps(v); }
// The sums of neighbouring lanes: those of a, then those of b.
KVCHAT_INLINE Vec pairSums(Vec a, Vec b) {
  const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
  return add(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
}

#elif defined(KVCHAT_AVX2)

constexpr int kRegisters = 16;
template <typename At>
KVCHAT_INLINE Vec loadQuads(At at) {
  return _mm256_castsi256_ps(_mm256_loadu2_m128i((const __m128i*)at(1), (const __m128i*)at(0)));
}
KVCHAT_INLINE Vec load(const ggml_fp16_t* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
KVCHAT_INLINE Vec load(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
}
KVCHAT_INLINE Vec toExponent(Vec v) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23));
}
template <typename Combine>
KVCHAT_INLINE float reduce(Vec v, Combine combine) {
  v = combine(v, _mm256_permute2f128_ps(v, v, 1));
  v = combine(v, _mm256_permute_ps(v, 0b01001110));
  return _mm256_cvtss_f32(combine(v, _mm256_permute_ps(v, 0b10110001)));
}
KVCHAT_INLINE float largestLane(Vec v) { return reduce(v, larger); }
KVCHAT_INLINE float laneSum(Vec v) { return reduce(v, add); }
KVCHAT_INLINE Vec pairSums(Vec a, Vec b) {
  const Vec sums = add(_mm256_shuffle_ps(a, b, 0b10001000), _mm256_shuffle_ps(a, b, 0b11011101));
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(sums), 0b11011000));
}

#else

// Where SVE exists, ggml's names mean its vectors, which cannot be kept in arrays.
using Vec = float32x4_t;
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
KVCHAT_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
KVCHAT_INLINE Vec load(const float* p) { return vld1q_f32(p); }
KVCHAT_INLINE void store(float* p, Vec v) { vst1q_f32(p, v); }
KVCHAT_INLINE Vec add(Vec a, Vec b) { return vaddq_f32(a, b); }
KVCHAT_INLINE Vec mul(Vec a, Vec b) { return vmulq_f32(a, b); }
KVCHAT_INLINE Vec mulAdd(Vec sum, Vec a, Vec b) { return vfmaq_f32(sum, a, b); }
KVCHAT_INLINE Vec sub(Vec a, Vec b) { return vsubq_f32(a, b); }
KVCHAT_INLINE Vec divide(Vec a, Vec b) { return vdivq_f32(a, b); }
KVCHAT_INLINE Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
KVCHAT_INLINE Vec toExponent(Vec v) {
  return vreinterpretq_f32_s32(vshlq_n_s32(vreinterpretq_s32_f32(v), 23));
}
KVCHAT_INLINE Vec squareRoot(Vec v) { return vsqrtq_f32(v); }
KVCHAT_INLINE Vec zipLow(Vec a, Vec b) { return vzip1q_f32(a, b); }
KVCHAT_INLINE Vec zipHigh(Vec a, Vec b) { return vzip2q_f32(a, b); }
template <typename At>
KVCHAT_INLINE Vec loadQuads(At at) {
  return load((const float*)at(0));
}
KVCHAT_INLINE Vec load(const ggml_fp16_t* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
KVCHAT_INLINE Vec load(const int8_t* p) {
  int32_t bytes;
  memcpy(&bytes, p, sizeof bytes);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))))));
}
KVCHAT_INLINE float largestLane(Vec v) { return vmaxvq_f32(v); }
KVCHAT_INLINE float laneSum(Vec v) { return vaddvq_f32(v); }
KVCHAT_INLINE Vec pairSums(Vec a, Vec b) { return vpaddq_f32(a, b); }

#endif

constexpr size_t kCacheLine = 64;

KVCHAT_INLINE void prefetch(const void* address) {
#ifdef KVCHAT_NEON
  __builtin_prefetch(address);
#else
  _mm_prefetch((const char*)address, _MM_HINT_T1);
#endif
}

// Into the nearest cache.
KVCHAT_INLINE void prefetchNear(const void* address) {
#ifdef KVCHAT_NEON
  __builtin_prefetch(address);
#else
  _mm_prefetch((const char*)address, _MM_HINT_T0);
#endif
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <int Count = kLanes>
KVCHAT_INLINE Vec laneSums(const Vec* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    return pairSums(laneSums<Count / 2>(vectors), laneSums<Count / 2>(vectors + Count / 2));
  }
}

// Reads four 32-bit values at each of row(0), row(1), … and puts value i of every row along the lanes of
// out[i].
template <typename Row>
KVCHAT_INLINE void transpose(Row row, Vec* out) {
  Vec in[4];
  KVCHAT_UNROLL for (int i = 0; i < 4; ++i) in[i] = loadQuads([&](int quad) { return row(4 * quad + i); });
  const Vec a = zipLow(in[0], in[2]), b = zipLow(in[1], in[3]), c = zipHigh(in[0], in[2]),
            d = zipHigh(in[1], in[3]);
  out[0] = zipLow(a, b);
  out[1] = zipHigh(a, b);
  out[2] = zipLow(c, d);
  out[3] = zipHigh(c, d);
}

KVCHAT_INLINE Vec magnitude(Vec v) { return larger(v, sub(splat(0), v)); }

// e^x for x up to 0, within 4 parts in a million, and exactly 0 below -88. It is 2^n, with n the whole number
// nearest to x / ln 2, times a polynomial of the rest.
KVCHAT_INLINE Vec exponential(Vec x) {
  // Adding 1.5 × 2^23 rounds to a whole number, and leaves it in the low bits. 127 is an exponent's bias.
  const Vec shift = splat(12582912.0f + 127), log2e = splat(1.44269504f);
  x = larger(splat(-88), x);
  const Vec shifted = mulAdd(shift, x, log2e), rest = mulAdd(sub(shift, shifted), x, log2e);
  Vec power = splat(0.00958287326f);
  for (const float term : {0.0559064813f, 0.240240986f, 0.693124187f, 1.0f})
    power = mulAdd(splat(term), power, rest);
  return mul(power, toExponent(shifted));
}

// cap × tanh(x), from exponentials that cannot overflow: one of the two is 1.
KVCHAT_INLINE Vec softCap(Vec x, float cap) {
  const Vec size = magnitude(x), up = exponential(sub(x, size)),
            down = exponential(sub(sub(splat(0), x), size));
  return mul(splat(cap), divide(sub(up, down), add(up, down)));
}

constexpr int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t roundUp(int64_t a, int64_t b) { return divideUp(a, b) * b; }

// Calls visit(std::integral_constant<int, count>) for a count from 1 to Max known only at run time.
template <int Max, typename Visit>
KVCHAT_INLINE void withConstant(int count, Visit visit) {
  if constexpr (Max > 1) {
    if (count < Max) return withConstant<Max - 1>(count, visit);
  }
  visit(std::integral_constant<int, Max>());
}

// Visits a small grid of vectors in unrolled loops, which lets the compiler keep it in registers.
template <typename Vector, int N, int Vectors, typename Visit>
KVCHAT_INLINE void forEachSum(Vector (&sums)[N][Vectors], Visit visit) {
  KVCHAT_UNROLL for (int n = 0; n < N; ++n) {
    KVCHAT_UNROLL for (int v = 0; v < Vectors; ++v) visit(sums[n][v], n, v);
  }
}

}  // namespace

#endif
