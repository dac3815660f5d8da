// Tells the compiler which functions of the C library have SIMD forms in libmvec.
#pragma once

#define SIMD_FORM _Pragma("omp declare simd notinbranch") __attribute__((const, nothrow))
#define UNARY(name) SIMD_FORM float name##f(float); SIMD_FORM double name(double);
#define BINARY(name) SIMD_FORM float name##f(float, float); SIMD_FORM double name(double, double);

namespace libmvec {
extern "C" {
#if VECTOR_MATH >= 1
UNARY(cos) UNARY(exp) UNARY(log) UNARY(sin) BINARY(pow)
#endif
#if VECTOR_MATH >= 2
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cosh) UNARY(sinh) UNARY(tan)
UNARY(tanh) UNARY(exp2) UNARY(expm1) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(erf) UNARY(erfc) BINARY(atan2)
#endif
}
}  // namespace libmvec

#undef UNARY
#undef BINARY
