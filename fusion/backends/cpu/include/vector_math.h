// The functions of the C library that have SIMD forms in glibc's libmvec, on x86.
//
// A function's forms for different vector widths round differently, from each other and from the scalar function, and
// GCC picks one for each loop and each loop's remainder. A value must have one set of bits, so kernels call `one_sinf`
// in place of `sinf`. Each of its forms repeats the lanes that it was given, and jumps to the library's widest form.
// They are in assembly, as C++ would add a hundred functions to every kernel's compile.
#pragma once

#if VECTOR_MATH

// The ABI's names of the widest forms, and for each narrower width, how to fill register `r` from its low bytes.
#if defined(__AVX512F__)
#define WIDEST_float "_ZGVeN16"
#define WIDEST_double "_ZGVeN8"
#define REPEAT_4(r) "vbroadcastss %xmm" r ", %zmm" r
#define REPEAT_8(r) "vbroadcastsd %xmm" r ", %zmm" r
#define REPEAT_16(r) "vshuff32x4 $0x00, %zmm" r ", %zmm" r ", %zmm" r
#define REPEAT_32(r) "vshuff32x4 $0x44, %zmm" r ", %zmm" r ", %zmm" r
#elif defined(__AVX2__)
#define WIDEST_float "_ZGVdN8"
#define WIDEST_double "_ZGVdN4"
#define REPEAT_4(r) "vbroadcastss %xmm" r ", %ymm" r
#define REPEAT_8(r) "vbroadcastsd %xmm" r ", %ymm" r
#define REPEAT_16(r) "vinsertf128 $1, %xmm" r ", %ymm" r ", %ymm" r
#define REPEAT_32(r)
#else
#define WIDEST_float "_ZGVbN4"
#define WIDEST_double "_ZGVbN2"
#define REPEAT_4(r) "shufps $0x00, %xmm" r ", %xmm" r
#define REPEAT_8(r) "shufps $0x44, %xmm" r ", %xmm" r
#define REPEAT_16(r)
#define REPEAT_32(r)
#endif
#define REPEAT_64(r)

#define FORM(label, bytes, target) label ": " REPEAT_##bytes("0") "; " REPEAT_##bytes("1") "; jmp " target "@PLT\n"

// `kinds` is the ABI's code for the parameters. The library makes the form for plain AVX of two calls of the SSE form.
#define FORMS(T, size, in_16, in_32, in_64, kinds, symbol)                                                     \
  asm(".pushsection .text\n" FORM("one_" symbol, size, WIDEST_##T kinds symbol)                                \
      FORM("_ZGVbN" #in_16 kinds "one_" symbol, 16, WIDEST_##T kinds symbol)                                   \
      FORM("_ZGVcN" #in_32 kinds "one_" symbol, 64, "_ZGVcN" #in_32 kinds symbol)                              \
      FORM("_ZGVdN" #in_32 kinds "one_" symbol, 32, WIDEST_##T kinds symbol)                                   \
      FORM("_ZGVeN" #in_64 kinds "one_" symbol, 64, WIDEST_##T kinds symbol) ".popsection");

#define DECLARE(T, name, symbol, ...) \
  _Pragma("omp declare simd notinbranch") T name(__VA_ARGS__) asm("one_" symbol) __attribute__((const, nothrow));
#define FLOAT(name, kinds, ...) FORMS(float, 4, 4, 8, 16, kinds, #name "f") DECLARE(float, name, #name "f", __VA_ARGS__)
#define DOUBLE(name, kinds, ...) FORMS(double, 8, 2, 4, 8, kinds, #name) DECLARE(double, name, #name, __VA_ARGS__)
#define UNARY(name) FLOAT(name, "v_", float) DOUBLE(name, "v_", double)
#define BINARY(name) FLOAT(name, "vv_", float, float) DOUBLE(name, "vv_", double, double)

UNARY(cos) UNARY(log) UNARY(sin) BINARY(pow) DOUBLE(exp, "v_", double)

#if VECTOR_MATH >= 2
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cosh) UNARY(sinh) UNARY(tan)
UNARY(tanh) UNARY(exp2) UNARY(expm1) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(erf) UNARY(erfc) BINARY(atan2)
#endif

#undef UNARY
#undef BINARY
#endif
