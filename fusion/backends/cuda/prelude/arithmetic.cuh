// The operations that C lacks, or defines otherwise than torch. Templates serve the integers, and overloads the floats.
#pragma once
#include <hardware.cuh>

#include "numbers.cuh"
#include "polynomial.cuh"

INLINE bool is_nan(float x) { return x != x; }
INLINE bool is_nan(double x) { return x != x; }
INLINE bool is_finite(float x) { return fabs(x) < infinity<float>(); }
INLINE bool is_finite(double x) { return fabs(x) < infinity<double>(); }
INLINE bool sign_bit(float x) { return bit_cast<i32>(x) < 0; }
INLINE bool sign_bit(double x) { return bit_cast<i64>(x) < 0; }

template <class T> INLINE bool is_negative(T x) {
  if constexpr (is_one_of<T, bool, u8, u32, u64>) return false;
  else return x < 0;
}

// ptxas joins chains of integer minima and maxima into three-input instructions, and can drop a negation as it does
// (pytorch/pytorch#190973). So whatever could become a link of such a chain passes through here.
template <class T> INLINE T unchained(T x) {
  if constexpr (is_one_of<T, i8, u8, i16, i32, i64, u64>) return x ^ T(hidden_zero());
  else return x;
}

// NaN propagates. The float forms are single instructions, in hardware.cuh.
template <class T> INLINE T minimum(T a, Plain<T> b) { return unchained(a < b || a != a ? a : b); }
template <class T> INLINE T maximum(T a, Plain<T> b) { return unchained(a > b || a != a ? a : b); }

// Unlike `?:`, it computes both sides, so it never branches.
template <class T> INLINE T pick(bool test, T yes, T no) { return test ? yes : no; }

// Divides a sum by a positive count. One Newton step makes the quotient exact where it can be, as for a constant row.
INLINE float mean_of(float total, float count) {
  const float reciprocal = rcp_approx(count), guess = total * reciprocal;
  return multiply_add(multiply_add(-guess, count, total), reciprocal, guess);
}
INLINE double mean_of(double total, double count) { return total / count; }

template <class T> INLINE T absolute(T x) { return is_negative(x) ? T(0 - Bits<T>(x)) : x; }
INLINE float absolute(float x) { return fabs(x); }
INLINE double absolute(double x) { return fabs(x); }

template <class T> INLINE T signum(T x) { return T(int(x > T(0)) - int(is_negative(x))); }

template <class T> INLINE T power(T base, Plain<T> exponent) {
  if (is_negative(exponent) && absolute(base) != T(1)) return 0;
  Wrapping<T> result = 1, square = base;
  for (Bits<T> rest = absolute(exponent); rest != 0; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return T(result);
}
INLINE float power(float base, float exponent) { return pow(base, exponent); }
INLINE double power(double base, double exponent) { return pow(base, exponent); }

template <class T> INLINE T quotient(T a, Plain<T> b) { return integer_divide(a, b); }
INLINE float quotient(float a, float b) { return a / b; }
INLINE double quotient(double a, double b) { return a / b; }

template <class T> INLINE T truncated_mod(T a, Plain<T> b) { return integer_remainder(a, b); }
INLINE float truncated_mod(float a, float b) { return fmod(a, b); }
INLINE double truncated_mod(double a, double b) { return fmod(a, b); }

// Whether the division that left this remainder rounded up when it truncated.
template <class T> INLINE bool rounded_up(T rest, T divisor) {
  return rest != 0 && is_negative(rest) != is_negative(divisor);
}

template <class T> INLINE T floored_mod(T a, Plain<T> b) {
  const T rest = truncated_mod(a, b);
  return rounded_up(rest, b) ? rest + b : rest;
}

template <class T> INLINE T floored_div(T a, Plain<T> b) {
  return integer_divide(a, b) - T(rounded_up(integer_remainder(a, b), b));
}

template <class T> INLINE T gcd(T a, Plain<T> b) {
  Bits<T> divisor = absolute(a), rest = absolute(b);
  while (rest != 0) {
    const Bits<T> next = divisor % rest;
    divisor = rest, rest = next;
  }
  return T(divisor);
}

// A count that is negative, or not below the width, shifts every bit out.
template <class T> INLINE bool is_shift_count(T count) { return Bits<T>(count) < 8 * sizeof(T); }

template <class T> INLINE T shift_left(T x, Plain<T> count) {
  return is_shift_count(count) ? T(Bits<T>(x) << count) : T(0);
}

template <class T> INLINE T shift_right(T x, Plain<T> count) {
  return is_shift_count(count) ? x >> count : T(0) - T(is_negative(x));
}

template <class T> INLINE T shift_right_logical(T x, Plain<T> count) {
  return is_shift_count(count) ? T(Bits<T>(x) >> count) : T(0);
}

template <class T> INLINE T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }

constexpr float LOG2_E = 1.4426950408889634f;

// Equal infinities are no distance apart.
template <class T> INLINE T distance_between(T a, T b) { return fabs(a == b ? T(0) : a - b); }

template <class T> INLINE T logaddexp(T a, T b) { return maximum(a, b) + log1p(exp(-distance_between(a, b))); }

// A scan takes several of these for each element. So log1p(t) / t is a polynomial, which is within 4e-8 on [0, 1].
INLINE float logaddexp(float a, float b) {
  const float t = exp2_approx(distance_between(a, b) * -LOG2_E);
  const float slope = polynomial(t, 1.0f, -0.49999648f, 0.33321324f, -0.24857163f, 0.19153652f, -0.13753796f,
                                 0.079204455f, -0.03006574f, 0.0053648106f);
  return multiply_add(t, slope, maximum(a, b));
}

// Approximate forms, for results that are then rounded to a narrow float.

// ex2.approx flushes subnormal results, which bf16 can hold. So this squares their square roots, which are normal.
INLINE float fast_exp(float x) {
  const float root = exp2_approx(x * (LOG2_E / 2));
  return root * root;
}

INLINE float fast_sigmoid(float x) { return rcp_approx(1.0f + exp2_approx(x * -LOG2_E)); }

// The scale keeps both the divisor and its reciprocal normal. Dividing a row by one value costs two multiplies each.
INLINE float fast_divide(float a, float b) {
#ifdef CHEAP_DIVISION
  return a / b;
#endif
  const float scale = fabs(b) > 0x1p64f ? 0x1p-32f : fabs(b) < 0x1p-64f ? 0x1p32f : 1.0f;
  return (a * scale) * rcp_approx(b * scale);
}

// The exponential form cancels near zero, so a polynomial, fitted for relative error, takes over there.
INLINE float fast_tanh(float x) {
  const float near_zero = x * polynomial(x * x, 1.0f, -0.33331882f, 0.13277621f, -0.04779380f);
  const float elsewhere = multiply_add(-2.0f, rcp_approx(1.0f + exp2_approx(x * (2 * LOG2_E))), 1.0f);
  return fabs(x) < 0.4f ? near_zero : elsewhere;
}

// erfc(|x|), from a polynomial that is fitted to its logarithm. From 4 on, it is negligible beside 1.
INLINE float normal_tail(float x) {
  const float t = fabs(x);
  const float slope = polynomial(t, -1.6279558f, -0.91786635f, -0.15059292f, 0.03200224f, -0.004257447f, 0.00025549933f);
  const float tail = exp2_approx(t * slope);
  return t >= 4.0f ? 0.0f : tail;
}

INLINE float fast_erf_plus_one(float x) { return x < 0.0f ? normal_tail(x) : 2.0f - normal_tail(x); }

INLINE float fast_erf(float x) {
  const float near_zero = x * polynomial(x * x, 1.1283792f, -0.37612639f, 0.11283792f);
  return fabs(x) < 0.125f ? near_zero : x < 0.0f ? normal_tail(x) - 1.0f : 1.0f - normal_tail(x);
}
