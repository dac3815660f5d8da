// What the shared prelude needs of a CPU. Nothing here branches, so that it all runs on SIMD lanes.
#pragma once

// GCC does not vectorise a loop that copies a struct.
#define NARROW_FLOAT(name, Storage) enum class name : Storage {};
#include "types.cuh"
#include "vector_math.h"
#include "libm.h"

#define INLINE inline __attribute__((always_inline))
#define HARDWARE_FP8 0
#define CHEAP_DIVISION

template <class To, class From> INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }
INLINE u32 hidden_zero() { return 0; }

// Conversions. Floats round to nearest even.

INLINE u16 cvt_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return u16((x != x ? 0x7fff0000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE u16 cvt_f16(float x) {
  const i32 magnitude = bit_cast<i32>(x) & 0x7fffffff;
  // The last bit of one half is worth the least subnormal, so adding it does the rounding.
  const i32 subnormal = bit_cast<i32>(fabs(x) + 0.5f) - bit_cast<i32>(0.5f);
  const i32 normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const i32 code = fabs(x) < 0x1p-14f ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return u16(x != x ? 0x7fff : (bit_cast<u32>(x) >> 16 & 0x8000) | code);
}

INLINE float cvt_from_f16(u16 x) {
  const i32 magnitude = x & 0x7fff, normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const i32 bits = magnitude < 0x400 ? bit_cast<i32>(float(magnitude) * 0x1p-24f) : normal;
  return bit_cast<float>(u32(bits) | u32(x & 0x8000) << 16);
}

INLINE u32 cvt_bf16x2(float low, float high) { return cvt_bf16(low) | u32(cvt_bf16(high)) << 16; }
INLINE u32 cvt_f16x2(float low, float high) { return cvt_f16(low) | u32(cvt_f16(high)) << 16; }

// Rounds toward zero and saturates, as on a GPU.
template <class To, class From> INLINE To cvt_integer(From x) {
  constexpr To TOP_BIT = To(Bits<To>(1) << (8 * sizeof(To) - 1)), LEAST = is_signed<To> ? TOP_BIT : 0, MOST = ~LEAST;
  return x > From(LEAST) ? (x < From(MOST) ? To(x) : MOST) : LEAST;
}

// Arithmetic

// Without the instruction, the library's FMA would be a slow call.
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
template <class T> INLINE T multiply_add(T a, T b, T c) { return a * b + c; }
#endif

#include "polynomial.cuh"

// The first choice is one instruction, which passes on a NaN in `a`. Setting all bits passes on one in `b`.
INLINE float minimum(float a, float b) { return bit_cast<float>(bit_cast<i32>(b < a ? b : a) | -i32(b != b)); }
INLINE float maximum(float a, float b) { return bit_cast<float>(bit_cast<i32>(b > a ? b : a) | -i32(b != b)); }

// The twin of the GPU's instruction, for results that are then rounded to a narrow float. Unlike a call of the library,
// it leaves the vector registers alone. Subnormal results are flushed.
INLINE float exp2_approx(float x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;
  const float low = x < -127.0f ? -127.0f : x, clipped = low > 128.0f ? 128.0f : low;
  const float shifted = clipped + ROUNDER, f = clipped - (shifted - ROUNDER);
  const float power = polynomial(f, 1.0f, 0.69314698f, 0.24022242f, 0.05550733f, 0.00967160f, 0.00132647f);
  return power * bit_cast<float>(bit_cast<u32>(shifted) << 23);
}

// Within an ulp, and in plain arithmetic, so that every compiler vectorises it and all lanes round alike.
INLINE float exp(float x) {
  constexpr float ROUNDER = 0x1.8p23f, LEAST = -104.0f, MOST = 89.0f;
  const float low = x < LEAST ? 0.0f : x, clipped = low > MOST ? MOST : low;
  const float shifted = multiply_add(clipped, 1.442695041f, ROUNDER), n = shifted - ROUNDER;
  // The first part of log(2) is so short that its product with `n` is exact.
  const float rest = multiply_add(n, -0x1.7f7d1cp-20f, multiply_add(n, -0x1.62e4p-1f, clipped));
  const float taylor = polynomial(rest, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
  // Two factors reach the subnormal results. What underflows is masked, as that is slow and masked scores do it often.
  const i32 exponent = i32(bit_cast<u32>(shifted) - bit_cast<u32>(ROUNDER)), half = exponent >> 1;
  const u32 kept = -u32(!(x < LEAST));
  return taylor * bit_cast<float>(u32(half + 127) << 23) * bit_cast<float>(u32(exponent - half + 127) << 23 & kept);
}

INLINE float rsqrt(float x) { return 1.0f / sqrt(x); }
INLINE float rcp_approx(float x) { return 1.0f / x; }

INLINE u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }

// The division instruction faults on a zero divisor, and on the least integer over -1.
template <class T> INLINE T integer_divide(T a, T b) {
  return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? T(0 - Bits<T>(a)) : a / b;
}

template <class T> INLINE T integer_remainder(T a, T b) { return T(a - Wrapping<T>(integer_divide(a, b)) * b); }
