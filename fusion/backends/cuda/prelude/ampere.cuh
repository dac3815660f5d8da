// The inline PTX of sm_80 that tensor-core kernels use. Each function has a twin in the emulator's ampere.cuh.
#pragma once
#include <hardware.cuh>

#include "memory.cuh"

template <class T> INLINE u32 shared_address(Shared<T> array, int offset) {
  return u32(__cvta_generic_to_shared(array)) + offset * int(sizeof(T));
}

// Returns an integer, of which the compiler then knows nothing. Equal calls are still made only once.
template <class T> INLINE T opaque(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else asm("" : "+r"(x));
  return x;
}

// The offset `(rest ^ flips) + immediate`, of which all but the rest is constant once loops are unrolled. The compiler
// cannot see into the rest, so accesses that have the same rest share one register for their address. Only an array that
// is aligned for a swizzle may have flips.
template <class Index> struct SplitOffset { Index rest, flips, immediate; };

template <class A, class B, class C> INLINE auto split_offset(A rest, B flips, C immediate) {
  return SplitOffset<decltype(rest + flips + immediate)>{rest, flips, immediate};
}

template <class T, class Index> INLINE u32 shared_address(Shared<T> array, SplitOffset<Index> offset) {
  constexpr int SIZE = sizeof(T);
  return opaque(opaque(shared_address(array, offset.rest)) ^ int(offset.flips) * SIZE) + int(offset.immediate) * SIZE;
}

template <class T, class Index> INLINE T* operator+(T* memory, SplitOffset<Index> offset) {
  return memory + opaque(opaque(offset.rest) ^ offset.flips) + offset.immediate;
}

// Threads

INLINE void sync_warp() { __syncwarp(); }

// A mask with a bit set for each lane in which `holds` is true. All 32 lanes must call it. It is a macro because CUDA
// declares an obsolete function of this name.
#define ballot(...) i32(__ballot_sync(0xffffffff, bool(__VA_ARGS__)))

INLINE int population_count(i32 mask) { return __popc(mask); }

// The position of the lowest 1, or -1 if there is none.
INLINE int lowest_set_bit(i32 mask) { return __ffs(mask) - 1; }

// Named barriers, with ids from 1 to 15. Whole warps call them, and a phase ends once `threads` threads have come. Only
// `named_barrier_sync` waits for that, and then sees what all of them wrote. A warp comes at most once in each phase.
INLINE void named_barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void named_barrier_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Keeps ptxas from hoisting later instructions above this point, or out of a rare branch. It is a loop that never repeats.
INLINE void scheduling_fence() {
  asm volatile("{ .reg .pred repeats; again: setp.ne.u32 repeats, %0, 0; @repeats nanosleep.u32 0; @repeats bra.uni again; }" ::"r"(hidden_zero()));
}

// Returns `word`, but so that ptxas cannot start to compute with it before this point.
INLINE u32 hidden(u32 word) {
  u32 time;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(time)::"memory");
  return word | (time & hidden_zero());
}

// Orders this thread's accesses to global memory for the whole device. Naming `memory` keeps the compiler from moving
// accesses through that `__restrict__` pointer across the fence.
template <class T> INLINE void fence_device(T* memory) { asm volatile("fence.acq_rel.gpu; // %0" ::"l"(memory) : "memory"); }

// Adds 1 to a counter, and returns its old value.
template <class Index> INLINE i32 atomic_increment(i32* counters, Index at) { return atomicAdd(counters + at, 1); }

// Starts a load at this very point. ptxas would sink an ordinary one past barriers to its first use, which then waits.
template <class T, class Index> INLINE void load_early(T& value, const T* source, Index offset) {
  value = bit_cast<T>(Bits<T>(*reinterpret_cast<const volatile Bits<T>*>(source + offset)));
}

// Asynchronous copies

// Starts to copy one word.
template <class T, class Index> INLINE void cp_async_word(Shared<T> target, int offset, const T* source, Index from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target, offset)), "l"(source + from) : "memory");
}

// Like `cp_async_word`, for 16 bytes that bypass L1. Unless `is_real`, it reads nothing and writes zeros.
template <class T, class Offset, class Index>
INLINE void cp_async_vector(Shared<T> target, Offset offset, const T* source, Index from, bool is_real) {
  asm volatile("{ .reg .pred ignores; setp.eq.u32 ignores, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignores; }"
               ::"r"(shared_address(target, offset)), "l"(source + from), "r"(int(is_real)) : "memory");
}

// Like `cp_async_vector`, but it reads only the first `count` elements, and writes zeros in place of the others.
template <class T, class Offset, class Index>
INLINE void cp_async_prefix(Shared<T> target, Offset offset, const T* source, Index from, int count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(target, offset)), "l"(source + from), "r"(count * int(sizeof(T))) : "memory");
}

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

// Tensor cores

// A warp moves four 8 x 8 matrices of 16-bit elements. Lane `8 * m + r` gives the address of row `r` of matrix `m`. Word `m`
// of lane `4 * r + p` is pair `p` of that row, or if the matrices are TRANSPOSED, of column `r`.

template <bool TRANSPOSED> struct Transpose { static constexpr char FLAG[] = ""; };
template <> struct Transpose<true> { static constexpr char FLAG[] = ".trans"; };

template <bool TRANSPOSED, class T, class Offset> INLINE void ldmatrix(u32* words, Shared<T> source, Offset offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4%5.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(source, offset)), "C"(Transpose<TRANSPOSED>::FLAG) : "memory");
}

// `(a & b) ^ c` in one instruction. With two constants, the compiler would make two of it.
INLINE u32 and_xor(u32 a, u32 b, u32 c) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The part of the name of an `mma.sync` that gives its shape and its types.
template <class A, class B> struct MmaName;
template <> struct MmaName<bf16, bf16> { static constexpr char TEXT[] = "m16n8k16.row.col.f32.bf16.bf16.f32"; };
template <> struct MmaName<f16, f16> { static constexpr char TEXT[] = "m16n8k16.row.col.f32.f16.f16.f32"; };
template <> struct MmaName<float, float> { static constexpr char TEXT[] = "m16n8k8.row.col.f32.tf32.tf32.f32"; };
template <> struct MmaName<e4m3, e4m3> { static constexpr char TEXT[] = "m16n8k32.row.col.f32.e4m3.e4m3.f32"; };
template <> struct MmaName<e4m3, e5m2> { static constexpr char TEXT[] = "m16n8k32.row.col.f32.e4m3.e5m2.f32"; };
template <> struct MmaName<e5m2, e4m3> { static constexpr char TEXT[] = "m16n8k32.row.col.f32.e5m2.e4m3.f32"; };
template <> struct MmaName<e5m2, e5m2> { static constexpr char TEXT[] = "m16n8k32.row.col.f32.e5m2.e5m2.f32"; };
template <> struct MmaName<i8, i8> { static constexpr char TEXT[] = "m16n8k32.row.col.s32.s8.s8.s32"; };

// A warp adds A (16 x K) times B (K x 8) to the four words of `d`, where K spans 32 bytes. FP8 needs sm_89. With
// `g = lane / 4` and `t = lane % 4`, a lane's word `2 * j + h` of A holds row `g + 8 * h`, and its word `j` of B holds
// column `g`, both in the 4 bytes along K from `16 * j + 4 * t`. Its word `2 * h + e` of `d` holds row `g + 8 * h`, column `2 * t + e`.
template <class A, class B> INLINE void mma_m16n8(u32* d, const u32* a, const u32* b) {
#define MMA_M16N8(kind, sums)                                                                            \
  asm volatile("mma.sync.aligned.%10 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
               : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "C"(MmaName<A, B>::TEXT))
  if constexpr (is_same<A, i8>) {
    MMA_M16N8("+r", d);
  } else {
    float sums[4] = {bit_cast<float>(d[0]), bit_cast<float>(d[1]), bit_cast<float>(d[2]), bit_cast<float>(d[3])};
    MMA_M16N8("+f", sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = bit_cast<u32>(sums[i]);
  }
#undef MMA_M16N8
}

// Rounds the bits of a float to the nearest TF32 number. The tensor cores would cut them off.
INLINE u32 round_to_tf32(u32 word) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
  return word;
}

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
