// All inline PTX and CUDA builtins. Each name here has a host twin in the emulator's file of the same name.
#pragma once
#include "types.cuh"

#define INLINE __device__ __forceinline__
#define NOINLINE static __device__ __noinline__
#define KERNEL(threads, min_blocks_per_sm) extern "C" __global__ __launch_bounds__(threads, min_blocks_per_sm)
#define CLUSTER(blocks) __cluster_dims__(blocks)
#define ASSUME(condition) __builtin_assume(condition)

// The generation whose instructions are used. A GPU that imitates an older one is told which.
#ifndef GENERATION
#define GENERATION __CUDA_ARCH__
#endif
#ifndef HARDWARE_FP8
#define HARDWARE_FP8 (GENERATION >= 890)
#endif

// Registers

template <class To, class From> INLINE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  union { From from; To to; } both = {x};
  return both.to;
}

// Zero, in a way that neither the front end nor ptxas can see through.
INLINE u32 hidden_zero() {
  u32 shared_bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  return shared_bytes >> 24;
}

// Hides where a value came from, so that nothing computed from it earlier is kept alive for later.
INLINE void make_opaque(u32& word) { asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(hidden_zero())); }

// The emulator's hook for checking register indices. Here they are constants, and there is nothing to do.
INLINE void check_registers(int, int, int) {}

// Memory

template <class T> using Global = T* __restrict__;
template <class T> using Shared = T*;  // Not __restrict__: other threads write it between barriers.

template <class Memory> struct ElementType;
template <class T> struct ElementType<T*> { using type = Plain<T>; };

template <class T> INLINE Shared<T> shared(int byte_offset, int /*count*/) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  return reinterpret_cast<T*>(shared_memory + byte_offset);
}

// The part of a BYTES-wide access that one load or store instruction moves: at most 16 bytes.
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Packet {
  static constexpr int WORDS = BYTES < 16 ? BYTES / 4 : 4;
  u32 words[WORDS];
};

template <int BYTES, class T, class Index> INLINE void load_words(u32* words, const T* source, Index offset) {
  if constexpr (BYTES == 2) {
    words[0] = *reinterpret_cast<const u16*>(source + offset);
  } else {
    constexpr int WORDS = Packet<BYTES>::WORDS;
#pragma unroll
    for (int p = 0; p < BYTES / 4 / WORDS; ++p) {
      const Packet<BYTES> packet = reinterpret_cast<const Packet<BYTES>*>(source + offset)[p];
#pragma unroll
      for (int w = 0; w < WORDS; ++w) words[p * WORDS + w] = packet.words[w];
    }
  }
}

template <int BYTES, class T, class Index> INLINE void store_words(T* target, Index offset, const u32* words) {
  if constexpr (BYTES == 2) {
    *reinterpret_cast<u16*>(target + offset) = u16(words[0]);
  } else {
    constexpr int WORDS = Packet<BYTES>::WORDS;
#pragma unroll
    for (int p = 0; p < BYTES / 4 / WORDS; ++p) {
      Packet<BYTES> packet;
#pragma unroll
      for (int w = 0; w < WORDS; ++w) packet.words[w] = words[p * WORDS + w];
      reinterpret_cast<Packet<BYTES>*>(target + offset)[p] = packet;
    }
  }
}

// A reduction (`red`), which does not wait for the old value. The form for float flushes subnormal numbers to zero.
template <class T, class Index> INLINE void atomic_add(T* target, Index offset, Plain<T> value) {
  const u64 address = __cvta_generic_to_global(target + offset);
  if constexpr (is_same<T, float>) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
  else if constexpr (is_same<T, double>) asm volatile("red.global.add.f64 [%0], %1;" ::"l"(address), "d"(value));
  else if constexpr (is_same<T, i32>) asm volatile("red.global.add.u32 [%0], %1;" ::"l"(address), "r"(value));
  else asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(value));
}

// Adds four floats, at an address that is a multiple of 16 bytes.
template <class Index> INLINE void atomic_add_four(float* target, Index offset, float a, float b, float c, float d) {
#if GENERATION >= 900
  const u64 address = __cvta_generic_to_global(target + offset);
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(a), "f"(b), "f"(c), "f"(d));
#else
  atomic_add(target, offset, a), atomic_add(target, offset + 1, b);
  atomic_add(target, offset + 2, c), atomic_add(target, offset + 3, d);
#endif
}

// These three take an element's bits for an integer of type Word, which has the same width.
template <class T, class Index, class Word> INLINE void atomic_max_bits(T* target, Index offset, Word value) {
  atomicMax(reinterpret_cast<Word*>(target + offset), value);
}

template <class T, class Index, class Word> INLINE void atomic_min_bits(T* target, Index offset, Word value) {
  atomicMin(reinterpret_cast<Word*>(target + offset), value);
}

template <class T, class Index, class Word> INLINE Word compare_and_swap(T* target, Index offset, Word old, Word value) {
  return atomicCAS(reinterpret_cast<Word*>(target + offset), old, value);
}

// Loads an element that other threads update atomically. It reads L2, where those updates are made.
template <class T, class Index> INLINE T load_relaxed(T* target, Index offset) {
  const u64 address = __cvta_generic_to_global(target + offset);
  Bits<T> bits;
  if constexpr (sizeof(T) == 4) asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  else asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(bits) : "l"(address));
  return bit_cast<T>(bits);
}

[[noreturn]] static __device__ __noinline__ void report_assertion(const char* message) {
  __assertfail(message, "fusion", 0, "kernel", sizeof(char));
  __builtin_unreachable();
}

// A call of an external function, such as __assertfail, makes ptxas serialise a kernel's wgmma. So such a kernel traps
// without a message. A call of a NOINLINE function of the same source has no such effect.
[[noreturn]] INLINE void assertion_failed([[maybe_unused]] const char* message) {
#ifdef USES_WGMMA
  __trap();
  __builtin_unreachable();
#else
  report_assertion(message);
#endif
}

[[noreturn]] INLINE void index_out_of_range(i64 /*index*/, i64 /*extent*/) { assertion_failed("index out of bounds"); }

// Starts to bring aligned 16-byte vectors into L2. Before sm_90 there is no instruction for it.
template <class T> INLINE void prefetch_vectors(const T* source, i64 offset, int bytes) {
#if GENERATION >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source + offset), "r"(bytes));
#endif
}

// Warps, blocks, clusters and grids

template <class T> INLINE T shuffle(T value, int lane) { return T(__shfl_sync(~0u, value, lane)); }
template <class T> INLINE T shuffle_xor(T value, int lane_mask) { return T(__shfl_xor_sync(~0u, value, lane_mask)); }
INLINE void barrier() { __syncthreads(); }

// Lets the next kernel start, as soon as every block has said so.
INLINE void launch_dependents() {
#if GENERATION >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Programmatic dependent launch: a kernel may start before the previous one has ended, so until this returns it must
// touch no global memory but to load steady tensors. It then lets the next kernel start in turn.
//
// A load through a const __restrict__ pointer is `ld.global.nc`, which a memory clobber does not hold back. So the wait
// is in a loop that never repeats: as neither compiler can prove that the loop ends, no load may move above it.
INLINE void griddepcontrol_wait() {
#if GENERATION >= 900
  u32 shared_bytes;
  do asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes)::"memory");
  while (shared_bytes >> 24);
#endif
}

INLINE u32 remote_address(const void* local, int block_rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(u32(__cvta_generic_to_shared(local))), "r"(block_rank));
  return remote;
}

#if GENERATION >= 900
INLINE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A mailbox is an mbarrier that counts the bytes that have been sent to its block. Unlike a cluster barrier, waiting on
// one needs no memory fence. One thread of each block opens it, and a cluster barrier comes before the first send.
INLINE void open_mailbox(Shared<u64> boxes, int box) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               ::"r"(u32(__cvta_generic_to_shared(boxes + box))) : "memory");
}

// Stores a value in the shared memory of a block of the cluster, and counts its bytes on that block's mailbox.
template <class T, class Index>
INLINE void send(Shared<u64> boxes, int box, int block_rank, Shared<T> target, Index offset, Plain<T> value) {
  static_assert(sizeof(T) >= 4, "a message has 4 or 8 bytes");
  const u32 place = remote_address(target + offset, block_rank), mailbox = remote_address(boxes + box, block_rank);
  if constexpr (sizeof(T) == 4)
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(place), "r"(bit_cast<u32>(value)), "r"(mailbox) : "memory");
  else
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 ::"r"(place), "l"(bit_cast<u64>(value)), "r"(mailbox) : "memory");
}

// Waits until `bytes` have arrived. `use` counts the earlier waits on this mailbox, which gives the phase. All threads of the
// cluster call it, and exactly one in each block is the `owner`.
INLINE void receive(Shared<u64> boxes, int box, int use, int bytes, bool owner) {
  const u32 mailbox = u32(__cvta_generic_to_shared(boxes + box));
  if (owner) asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(mailbox), "r"(bytes) : "memory");
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(mailbox), "r"(use & 1) : "memory");
}

#endif

// Conversions. Floats round to nearest even, and a pair holds its first value in the low bits.

INLINE u16 cvt_f16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE float cvt_from_f16(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }

INLINE u32 cvt_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The conversion of a single value shares the special function unit, which has a quarter of the rate of that of a pair.
// Do not `ASSUME` that the pair's low half is zero. Where a branch joins it with a loaded word, NVRTC 13.0 would then
// widen that word's high half without masking its low one.
INLINE u16 cvt_bf16(float x) { return u16(cvt_bf16x2(0.0f, x) >> 16); }

INLINE u32 cvt_f16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if HARDWARE_FP8
INLINE u16 cvt_satfinite_e4m3x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u16 cvt_satfinite_e5m2x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float cvt_from_e4m3(u8 x) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(x)));
  return cvt_from_f16(u16(halves));
}
#endif

// Rounds toward zero and saturates. A C++ cast is the same instruction, but undefined out of range.
template <class To> INLINE To cvt_integer(float x) {
  if constexpr (sizeof(To) == 4) return is_signed<To> ? To(__float2int_rz(x)) : To(__float2uint_rz(x));
  else return is_signed<To> ? To(__float2ll_rz(x)) : To(__float2ull_rz(x));
}

template <class To> INLINE To cvt_integer(double x) {
  if constexpr (sizeof(To) == 4) return is_signed<To> ? To(__double2int_rz(x)) : To(__double2uint_rz(x));
  else return is_signed<To> ? To(__double2ll_rz(x)) : To(__double2ull_rz(x));
}

// Arithmetic. The functions of the C library are built into NVRTC.

INLINE float minimum(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE float maximum(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE float exp2_approx(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float rcp_approx(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }
INLINE u32 funnel_shift(u32 low, u32 high, int bits) { return __funnelshift_r(low, high, bits); }
INLINE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

// Division by zero gives an unspecified value, and never faults.
template <class T> INLINE T integer_divide(T a, T b) { return a / b; }
template <class T> INLINE T integer_remainder(T a, T b) { return a % b; }
