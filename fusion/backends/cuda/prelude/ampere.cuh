// The inline PTX of sm_80 that tensor-core kernels use. Each function has a twin in the emulator's ampere.cuh.
#pragma once
#include <hardware.cuh>

#include "memory.cuh"

// Starts to copy 16 bytes that bypass L1, and that L2 drops first, as a stream is read once. Unless `is_real`, it reads
// nothing and writes zeros.
template <class T, class Index> INLINE void cp_async_streaming(Shared<i32> target, int offset, const T* source, Index from, bool is_real) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               ::"r"(u32(__cvta_generic_to_shared(target)) + 4 * offset), "l"(source + from), "r"(is_real ? 16 : 0), "l"(policy) : "memory");
}

// Starts to copy the aligned word that holds an element.
template <class T, class Index> INLINE void cp_async_element(Shared<i32> target, int offset, const T* source, Index from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               ::"r"(u32(__cvta_generic_to_shared(target)) + 4 * offset), "l"(u64(source + from) & ~3ull) : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest PENDING commit groups of copies have landed.
template <int PENDING> INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// A warp adds A (16 x 16) times B (16 x 8), of the 16-bit type T, to the four registers of the accumulator from `at`.
// With `g = lane / 4` and `t = lane % 4`, a lane's word `2 * j + h` of A holds row `g + 8 * h`, and its word `b_at + j` of B
// holds column `g`, both at the two positions from `8 * j + 2 * t` along K. Its register `at + 2 * h + e` holds row
// `g + 8 * h`, column `2 * t + e`.
template <class T, int SIZE, int B_SIZE>
INLINE void mma_sync(Registers<float, SIZE>& accumulator, int at, const Registers<i32, 4>& a, const Registers<i32, B_SIZE>& b, int b_at) {
  float d[4] = {accumulator.get(at), accumulator.get(at + 1), accumulator.get(at + 2), accumulator.get(at + 3)};
#define MMA_SYNC(type)                                                                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                                      \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[b_at]), "r"(b.words[b_at + 1]))
  if constexpr (is_same<T, bf16>) MMA_SYNC("bf16");
  else MMA_SYNC("f16");
#undef MMA_SYNC
#pragma unroll
  for (int i = 0; i < 4; ++i) accumulator.set(at + i, d[i]);
}

// `a * b + c` for both halves of words that hold two values of the 16-bit type T.
template <class T> INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (is_same<T, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The value of one of a word's four E4M3 codes. Two neighbours share the conversion, which gives a pair of f16.
template <int BYTE> INLINE float widen_e4m3_byte(u32 word) {
#if HARDWARE_FP8
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> BYTE / 2 * 16)));
  return cvt_from_f16(u16(halves >> BYTE % 2 * 16));
#else
  return cvt_from_e4m3(u8(word >> BYTE * 8));
#endif
}
