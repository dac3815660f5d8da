// The functions of the C library that have SIMD forms in libmvec.
#pragma once

#define SIMD_FORM(T, name, symbol, ...) \
  _Pragma("omp declare simd notinbranch") T name(__VA_ARGS__) asm(symbol) __attribute__((const, nothrow));
#define UNARY(name) SIMD_FORM(float, name, #name "f", float) SIMD_FORM(double, name, #name, double)
#define BINARY(name) SIMD_FORM(float, name, #name "f", float, float) SIMD_FORM(double, name, #name, double, double)

#if VECTOR_MATH >= 1
UNARY(cos) UNARY(log) UNARY(sin) BINARY(pow)
SIMD_FORM(double, exp, "exp", double)
SIMD_FORM(float, library_exp, "expf", float)

// The library takes lanes that underflow one by one, and masked attention scores are full of them.
inline float exp(float x) {
  const unsigned kept = -unsigned(!(x < -104.0f));
  const float power = library_exp(__builtin_bit_cast(float, __builtin_bit_cast(unsigned, x) & kept));
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, power) & kept);
}
#endif

#if VECTOR_MATH >= 2
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cosh) UNARY(sinh) UNARY(tan)
UNARY(tanh) UNARY(exp2) UNARY(expm1) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(erf) UNARY(erfc) BINARY(atan2)
#endif

#undef SIMD_FORM
#undef UNARY
#undef BINARY
