// The wgmma instruction at each width. Inline PTX must name its operands one by one, hence the tables.
#pragma once
#include <hardware.cuh>

template <class A, class B> struct Operands;
template <> struct Operands<bf16, bf16> { static constexpr char TYPES[] = "k16.f32.bf16.bf16"; };
template <> struct Operands<f16, f16> { static constexpr char TYPES[] = "k16.f32.f16.f16"; };
template <> struct Operands<float, float> { static constexpr char TYPES[] = "k8.f32.tf32.tf32"; };
template <> struct Operands<e4m3, e4m3> { static constexpr char TYPES[] = "k32.f32.e4m3.e4m3"; };
template <> struct Operands<e4m3, e5m2> { static constexpr char TYPES[] = "k32.f32.e4m3.e5m2"; };
template <> struct Operands<e5m2, e4m3> { static constexpr char TYPES[] = "k32.f32.e5m2.e4m3"; };
template <> struct Operands<e5m2, e5m2> { static constexpr char TYPES[] = "k32.f32.e5m2.e5m2"; };

// Only the forms for 16-bit operands can transpose them.
template <int SIZE, bool A, bool B> struct Transposes { static constexpr char FLAGS[] = ""; };
template <bool A, bool B> struct Transposes<2, A, B> { static constexpr char FLAGS[] = {',', '0' + A, ',', '0' + B, 0}; };

template <int N> struct Wgmma;

#define WGMMA(N, a_at, b_at, adds_at, types_at, flags_at)                                                      \
  template <> struct Wgmma<N> {                                                                                \
    template <class Types, class Flags> static INLINE void issue(u32* words, u64 a, u64 b, u32 adds) {         \
      asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #adds_at ", 0; wgmma.mma_async.sync.aligned.m64n"  \
                   #N "%" #types_at " {" SLOTS_##N "}, %" #a_at ", %" #b_at ", adds, 1, 1%" #flags_at "; }"    \
                   : WORDS_##N : "l"(a), "l"(b), "r"(adds), "C"(Types::TYPES), "C"(Flags::FLAGS));             \
    }                                                                                                          \
  };

#define SLOTS_8 "%0, %1, %2, %3"
#define SLOTS_16 SLOTS_8 ", %4, %5, %6, %7"
#define SLOTS_32 SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SLOTS_48 SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SLOTS_64 SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_80 SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SLOTS_96 SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_112 SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SLOTS_128 SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SLOTS_144 SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SLOTS_160 SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SLOTS_176 SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SLOTS_192 SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SLOTS_208 SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SLOTS_224 SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SLOTS_240 SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SLOTS_256 SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define FOUR(at) "+r"(words[at]), "+r"(words[at + 1]), "+r"(words[at + 2]), "+r"(words[at + 3])
#define WORDS_8 FOUR(0)
#define WORDS_16 WORDS_8, FOUR(4)
#define WORDS_32 WORDS_16, FOUR(8), FOUR(12)
#define WORDS_48 WORDS_32, FOUR(16), FOUR(20)
#define WORDS_64 WORDS_48, FOUR(24), FOUR(28)
#define WORDS_80 WORDS_64, FOUR(32), FOUR(36)
#define WORDS_96 WORDS_80, FOUR(40), FOUR(44)
#define WORDS_112 WORDS_96, FOUR(48), FOUR(52)
#define WORDS_128 WORDS_112, FOUR(56), FOUR(60)
#define WORDS_144 WORDS_128, FOUR(64), FOUR(68)
#define WORDS_160 WORDS_144, FOUR(72), FOUR(76)
#define WORDS_176 WORDS_160, FOUR(80), FOUR(84)
#define WORDS_192 WORDS_176, FOUR(88), FOUR(92)
#define WORDS_208 WORDS_192, FOUR(96), FOUR(100)
#define WORDS_224 WORDS_208, FOUR(104), FOUR(108)
#define WORDS_240 WORDS_224, FOUR(112), FOUR(116)
#define WORDS_256 WORDS_240, FOUR(120), FOUR(124)

WGMMA(8, 4, 5, 6, 7, 8)
WGMMA(16, 8, 9, 10, 11, 12)
WGMMA(32, 16, 17, 18, 19, 20)
WGMMA(48, 24, 25, 26, 27, 28)
WGMMA(64, 32, 33, 34, 35, 36)
WGMMA(80, 40, 41, 42, 43, 44)
WGMMA(96, 48, 49, 50, 51, 52)
WGMMA(112, 56, 57, 58, 59, 60)
WGMMA(128, 64, 65, 66, 67, 68)
WGMMA(144, 72, 73, 74, 75, 76)
WGMMA(160, 80, 81, 82, 83, 84)
WGMMA(176, 88, 89, 90, 91, 92)
WGMMA(192, 96, 97, 98, 99, 100)
WGMMA(208, 104, 105, 106, 107, 108)
WGMMA(224, 112, 113, 114, 115, 116)
WGMMA(240, 120, 121, 122, 123, 124)
WGMMA(256, 128, 129, 130, 131, 132)
