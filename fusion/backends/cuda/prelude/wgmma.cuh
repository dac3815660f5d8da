// wgmma.mma_async for each N. Inline PTX must name its operands one by one, hence the tables of macros.
#pragma once
#include <hardware.cuh>

// The part of the instruction's name that gives K and the types.
template <class A, class B> struct Operands;
template <> struct Operands<bf16, bf16> { static constexpr char TYPES[] = "k16.f32.bf16.bf16"; };
template <> struct Operands<f16, f16> { static constexpr char TYPES[] = "k16.f32.f16.f16"; };
template <> struct Operands<float, float> { static constexpr char TYPES[] = "k8.f32.tf32.tf32"; };
template <> struct Operands<e4m3, e4m3> { static constexpr char TYPES[] = "k32.f32.e4m3.e4m3"; };
template <> struct Operands<e4m3, e5m2> { static constexpr char TYPES[] = "k32.f32.e4m3.e5m2"; };
template <> struct Operands<e5m2, e4m3> { static constexpr char TYPES[] = "k32.f32.e5m2.e4m3"; };
template <> struct Operands<e5m2, e5m2> { static constexpr char TYPES[] = "k32.f32.e5m2.e5m2"; };
template <> struct Operands<i8, i8> { static constexpr char TYPES[] = "k32.s32.s8.s8"; };

// The trailing immediates. Float instructions have imm-scale for A and B, and 16-bit ones then have imm-trans for each
// matrix in shared memory. Integer instructions have neither.
template <class T, int ELEMENT_BYTES, bool... TRANSPOSED> struct Immediates { static constexpr char FLAGS[] = ",1,1"; };
template <bool... TRANSPOSED> struct Immediates<i8, 1, TRANSPOSED...> { static constexpr char FLAGS[] = ""; };
template <class T, bool B> struct Immediates<T, 2, B> { static constexpr char FLAGS[] = {',', '1', ',', '1', ',', '0' + B, 0}; };
template <class T, bool A, bool B> struct Immediates<T, 2, A, B> {
  static constexpr char FLAGS[] = {',', '1', ',', '1', ',', '0' + A, ',', '0' + B, 0};
};

// `ss` reads A through a shared-memory descriptor, and `rs` from four registers. Both read B through a descriptor.
template <int N> struct Wgmma;

// The arguments after N number the asm statement's inputs, which follow the accumulator's N / 2 registers.
#define WGMMA(N, b_at, scale_at, types_at, flags_at, a0, a1, a2, a3)                                           \
  template <> struct Wgmma<N> {                                                                                \
    template <class Types, class Flags> static INLINE void ss(u32* d, u64 a, u64 b, u32 scale_d) {             \
      ISSUE(N, b_at, scale_at, types_at, flags_at, "%" #a0, "l"(a));                                           \
    }                                                                                                          \
    template <class Types, class Flags> static INLINE void rs(u32* d, const u32* a, u64 b, u32 scale_d) {      \
      ISSUE(N, b_at, scale_at, types_at, flags_at, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}",                 \
            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                       \
    }                                                                                                          \
  };

#define ISSUE(N, b_at, scale_at, types_at, flags_at, a_text, ...)                                              \
  asm volatile("{ .reg .pred scale_d; setp.ne.b32 scale_d, %" #scale_at ", 0; "                                \
               "wgmma.mma_async.sync.aligned.m64n" #N "%" #types_at " {" D_TEXT_##N "}, " a_text ", %" #b_at   \
               ", scale_d%" #flags_at "; }"                                                                    \
               : D_OPERANDS_##N : "l"(b), "r"(scale_d), "C"(Types::TYPES), "C"(Flags::FLAGS), __VA_ARGS__)

#define D_TEXT_8 "%0, %1, %2, %3"
#define D_TEXT_16 D_TEXT_8 ", %4, %5, %6, %7"
#define D_TEXT_32 D_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define D_TEXT_48 D_TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define D_TEXT_64 D_TEXT_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define D_TEXT_80 D_TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define D_TEXT_96 D_TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define D_TEXT_112 D_TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define D_TEXT_128 D_TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define D_TEXT_144 D_TEXT_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define D_TEXT_160 D_TEXT_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define D_TEXT_176 D_TEXT_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define D_TEXT_192 D_TEXT_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define D_TEXT_208 D_TEXT_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define D_TEXT_224 D_TEXT_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define D_TEXT_240 D_TEXT_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define D_TEXT_256 D_TEXT_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define FOUR(at) "+r"(d[at]), "+r"(d[at + 1]), "+r"(d[at + 2]), "+r"(d[at + 3])
#define D_OPERANDS_8 FOUR(0)
#define D_OPERANDS_16 D_OPERANDS_8, FOUR(4)
#define D_OPERANDS_32 D_OPERANDS_16, FOUR(8), FOUR(12)
#define D_OPERANDS_48 D_OPERANDS_32, FOUR(16), FOUR(20)
#define D_OPERANDS_64 D_OPERANDS_48, FOUR(24), FOUR(28)
#define D_OPERANDS_80 D_OPERANDS_64, FOUR(32), FOUR(36)
#define D_OPERANDS_96 D_OPERANDS_80, FOUR(40), FOUR(44)
#define D_OPERANDS_112 D_OPERANDS_96, FOUR(48), FOUR(52)
#define D_OPERANDS_128 D_OPERANDS_112, FOUR(56), FOUR(60)
#define D_OPERANDS_144 D_OPERANDS_128, FOUR(64), FOUR(68)
#define D_OPERANDS_160 D_OPERANDS_144, FOUR(72), FOUR(76)
#define D_OPERANDS_176 D_OPERANDS_160, FOUR(80), FOUR(84)
#define D_OPERANDS_192 D_OPERANDS_176, FOUR(88), FOUR(92)
#define D_OPERANDS_208 D_OPERANDS_192, FOUR(96), FOUR(100)
#define D_OPERANDS_224 D_OPERANDS_208, FOUR(104), FOUR(108)
#define D_OPERANDS_240 D_OPERANDS_224, FOUR(112), FOUR(116)
#define D_OPERANDS_256 D_OPERANDS_240, FOUR(120), FOUR(124)

WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
