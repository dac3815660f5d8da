// The MMA of one warp, on operands in registers. `mma_m16n8` in ampere.cuh describes their layouts.
#pragma once
#include <ampere.cuh>

#include "memory.cuh"

// Loads 16 rows of an operand, by 32 bytes along K, into the four words from element `at`. `offset` is this lane's
// address for `ldmatrix`.
template <bool TRANSPOSED, class T, int N, class Offset>
INLINE void load_operand(Registers<T, N>& operand, int at, Shared<T> tile, Offset offset) {
  static_assert(sizeof(T) == 2 || !TRANSPOSED, "only 16-bit operands can be MN-major");
  check_registers(at, 16 / sizeof(T), N);
  u32* const words = operand.words + at * int(sizeof(T)) / 4;
  ldmatrix<TRANSPOSED>(words, tile, offset);
  if constexpr (is_same<T, float>) {
#pragma unroll
    for (int w = 0; w < 4; ++w) words[w] = round_to_tf32(words[w]);
  }
}

// The FP16 values of the FP8 codes in bytes 1 and 3 of a word. An E5M2 code is the upper byte of its FP16 value.
//
// Moved down by a bit, an E4M3 code is an FP16 number 256 times too small, even if it is subnormal. The code for NaN is
// then 1.875, and alone overflows when it is multiplied by 35,008. Zero times that infinity gives the NaN.
template <class T> INLINE u32 widen_odd_bytes(u32 word) {
  if constexpr (is_same<T, e5m2>) return word & 0xff00ff00;
  constexpr u32 TIMES_256 = 0x5c005c00, TIMES_35008 = 0x78467846;
  const u32 small = and_xor(word, 0x80008000, word >> 1 & 0x3f803f80);
  return multiply_add_pairs<f16>(multiply_add_pairs<f16>(small, TIMES_35008, 0), 0, multiply_add_pairs<f16>(small, TIMES_256, 0));
}

// Like `load_operand`, for FP8 codes, which become the eight words of two k-blocks of FP16. Even and odd bytes part,
// which permutes K alike for A and for B. A's k-blocks follow each other, and B's do so for each 8 rows.
template <bool IS_A, class T, int N, class Offset>
INLINE void load_widened(Registers<f16, N>& operand, int at, Shared<T> tile, Offset offset) {
  check_registers(at, 16, N);
  u32 codes[4];
  ldmatrix<false>(codes, tile, offset);
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    u32* const even = operand.words + at / 2 + (IS_A ? w / 2 * 4 + w % 2 : 2 * w);
    even[0] = widen_odd_bytes<T>(codes[w] << 8);
    even[IS_A ? 2 : 1] = widen_odd_bytes<T>(codes[w]);
  }
}

// Adds the product of the fragments from `a_at` and `b_at` to the 16 x 8 block of the accumulator from `at`, or unless
// `accumulate`, overwrites it.
template <class D, int SIZE, class A, int A_SIZE, class B, int B_SIZE>
INLINE void warp_mma(Registers<D, SIZE>& accumulator, int at, const Registers<A, A_SIZE>& a, int a_at,
                     const Registers<B, B_SIZE>& b, int b_at, bool accumulate) {
  check_registers(at, 4, SIZE), check_registers(a_at, 16 / sizeof(A), A_SIZE), check_registers(b_at, 8 / sizeof(B), B_SIZE);
  u32* const d = accumulator.words + at;
#pragma unroll
  for (int w = 0; w < 4; ++w) d[w] = accumulate ? d[w] : 0;
  mma_m16n8<A, B>(d, a.words + a_at * int(sizeof(A)) / 4, b.words + b_at * int(sizeof(B)) / 4);
}
