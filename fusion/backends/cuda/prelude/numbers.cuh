// Conversions between the element types, with the results of torch's casts.
#pragma once
#include <hardware.cuh>

template <class T> INLINE T infinity() { return T(bit_cast<float>(0x7f800000u)); }
template <class T> INLINE T quiet_nan() { return T(bit_cast<float>(0x7fc00000u)); }

#if !HARDWARE_FP8
// Rounds to nearest even, and stops at the code LARGEST.
template <int MANTISSA, int BIAS, u32 LARGEST> INLINE u32 encode_fp8(float x) {
  constexpr int DROPPED = 23 - MANTISSA;
  constexpr u32 REBIAS = (127 - BIAS) << 23, LEAST_NORMAL = REBIAS + (1 << 23);
  // The last bit of this float is worth the least subnormal, so adding it does the rounding.
  constexpr u32 ROUNDER = LEAST_NORMAL + (DROPPED << 23);
  const u32 sign = bit_cast<u32>(x) >> 31 << 7, magnitude = bit_cast<u32>(x) & 0x7fffffff;
  const u32 subnormal = bit_cast<u32>(fabs(x) + bit_cast<float>(ROUNDER)) - ROUNDER;
  const u32 normal = (magnitude - REBIAS + (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1)) >> DROPPED;
  const u32 code = magnitude < LEAST_NORMAL ? subnormal : normal;
  return x != x ? 0x7f : sign | (code < LARGEST ? code : LARGEST);
}

INLINE u16 cvt_satfinite_e4m3x2(float low, float high) {
  return u16(encode_fp8<3, 7, 0x7e>(low) | encode_fp8<3, 7, 0x7e>(high) << 8);
}

INLINE u16 cvt_satfinite_e5m2x2(float low, float high) {
  return u16(encode_fp8<2, 15, 0x7b>(low) | encode_fp8<2, 15, 0x7b>(high) << 8);
}

// Moved into the fields of an f16, the bits mean the same but for the exponent's bias, subnormals included.
INLINE float cvt_from_e4m3(u8 x) {
  const int magnitude = x & 0x7f;
  return magnitude == 0x7f ? quiet_nan<float>() : cvt_from_f16(u16((x & 0x80) << 8 | magnitude << 7)) * 256.0f;
}
#endif

// The instruction can only saturate, but the code after the largest finite one is infinity.
INLINE u16 cvt_e5m2x2(float low, float high) {
  constexpr float ROUNDS_TO_INFINITY = 61440.0f;
  const int overflows = int(fabs(low) >= ROUNDS_TO_INFINITY) | int(fabs(high) >= ROUNDS_TO_INFINITY) << 8;
  return u16(cvt_satfinite_e5m2x2(low, high) + overflows);
}

// Drops the sign and rounds the significand to no fraction bits. Its leading bit settles a tie.
INLINE u8 cvt_e8m0(float x) {
  const u32 magnitude = bit_cast<u32>(x) & 0x7fffffff, exponent = magnitude >> 23;
  return u8(exponent == 0xff ? 0xff : (magnitude + 0x3fffff + (exponent != 0)) >> 23);
}

template <class T> INLINE Bits<T> bits_of(T x) { return bit_cast<Bits<T>>(x); }

// Plain shifts, which the compiler merges with those that took the value out of its word.
INLINE float widen(bf16 x) { return bit_cast<float>(u32(bits_of(x)) << 16); }
INLINE float widen(f16 x) { return cvt_from_f16(bits_of(x)); }
INLINE float widen(e4m3 x) { return cvt_from_e4m3(bits_of(x)); }
INLINE float widen(e5m2 x) { return cvt_from_f16(u16(bits_of(x) << 8)); }

// Both ends of the range need the top mantissa bit: 2^-127 is a subnormal float, and the last code is NaN.
INLINE float widen(e8m0 x) {
  const u32 code = bits_of(x);
  return bit_cast<float>(code << 23 | u32(code == 0 || code == 0xff) << 22);
}

// The bits of two narrow floats, side by side.
template <class To> INLINE u32 narrow_pair(float low, float high) {
  if constexpr (is_same<To, bf16>) return cvt_bf16x2(low, high);
  else if constexpr (is_same<To, f16>) return cvt_f16x2(low, high);
  else if constexpr (is_same<To, e4m3>) return cvt_satfinite_e4m3x2(low, high);
  else if constexpr (is_same<To, e5m2>) return cvt_e5m2x2(low, high);
  else return cvt_e8m0(low) | cvt_e8m0(high) << 8;
}

// Rounds a float to BF16 precision. A pair whose low half is zero is that float already.
INLINE float round_to_bf16(float x) { return bit_cast<float>(cvt_bf16x2(0.0f, x)); }

template <class To> INLINE To narrow(float x) {
  if constexpr (is_same<To, bf16>) return To{cvt_bf16(x)};
  else if constexpr (is_same<To, f16>) return To{cvt_f16(x)};
  else return To{u8(narrow_pair<To>(x, 0.0f))};
}

template <class To, class From> INLINE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow<From>) return convert<To>(widen(x));
  else if constexpr (is_narrow<To>) return narrow<To>(float(x));
  else if constexpr (is_one_of<To, i8, u8, i16>) return To(convert<i32>(x));
  else if constexpr (is_integer<To> && is_one_of<From, float, double>) return cvt_integer<To>(x);
  else return To(x);
}
