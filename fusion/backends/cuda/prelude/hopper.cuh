// The inline PTX of sm_90a that tensor-core kernels use. Each function has a twin in the emulator's hopper.cuh.
//
// Offsets into shared memory count elements. A TMA box lies there row after row. Rows of 32, 64 or 128 bytes are swizzled:
// address bits 7 and up are XORed into bits 4 and up, as many as stay within the row. Longer rows are not swizzled.
#pragma once
#include <ampere.cuh>
#include <hardware.cuh>

#include "memory.cuh"
#include "operand_layouts.cuh"
#include "wgmma.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };
#define TENSOR_MAP const __grid_constant__ TensorMap

// Threads

// True in one lane of the warp. All lanes must call it.
INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }" : "=r"(chosen));
  return chosen;
}

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

// Sets the registers of each thread of a warpgroup to COUNT. An increase waits until another warpgroup has freed enough.
template <int COUNT> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// mbarriers. A phase completes once all its arrivals have come, and all the bytes that they said to expect.

INLINE void mbarrier_init(Shared<u64> barriers, int at, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barriers, at)), "r"(arrivals) : "memory");
}

// Comes between a thread's `mbarrier_init`s and the block or cluster barrier after which others may use them.
INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void mbarrier_arrive(Shared<u64> barriers, int at) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barriers, at)) : "memory");
}

INLINE void mbarrier_arrive_remote(Shared<u64> barriers, int at, int block_rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(barriers + at, block_rank)) : "memory");
}

INLINE void mbarrier_arrive_expect_tx(Shared<u64> barriers, int at, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barriers, at)), "r"(bytes)
               : "memory");
}

// Waits for the phase of this parity to complete. Phases count from 0, and on a new barrier parity 1 does not wait.
INLINE void mbarrier_wait(Shared<u64> barriers, int at, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(barriers, at)), "r"(parity) : "memory");
}

// Arrives once all the `cp.async` copies that this thread has started are complete.
INLINE void cp_async_mbarrier_arrive(Shared<u64> barriers, int at) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barriers, at)) : "memory");
}

// TMA. The corner of a box has one coordinate for each dim of its tensor map, innermost first. What lies outside the
// tensor is loaded as zeros, counts towards the barrier's bytes, and is not stored.

#define BOX_1D "{%0}"
#define BOX_2D "{%0, %1}"
#define BOX_3D "{%0, %1, %2}"
#define BOX_4D "{%0, %1, %2, %3}"
#define BOX_5D "{%0, %1, %2, %3, %4}"
#define IF_RANK(rank, name, middle, end, ...)                                                           \
  if constexpr (sizeof...(corner) == rank)                                                              \
    asm volatile(name #rank "d" middle "[%5, " BOX_##rank##D "]" end ";"                                \
                 ::"r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]), "l"(&map), __VA_ARGS__ : "memory");
#define ON_BOX(...)                       \
  const int c[5] = {int(corner)...};      \
  IF_RANK(1, __VA_ARGS__) IF_RANK(2, __VA_ARGS__) IF_RANK(3, __VA_ARGS__) IF_RANK(4, __VA_ARGS__) IF_RANK(5, __VA_ARGS__)

INLINE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies a tensor map to shared memory, where `tensormap.replace` can edit it.
INLINE void draft_map(Shared<u64> draft, const TensorMap& map) {
#pragma unroll
  for (int i = 0; i < 16; ++i) draft[i] = map.opaque[i];
}

// Copies an edited tensor map to the 128 bytes of global memory at `first`. This thread may then use it for TMA.
INLINE void publish_map(u64& first, Shared<u64> draft) {
#pragma unroll
  for (int i = 0; i < 16; ++i) (&first)[i] = draft[i];
  asm volatile("fence.proxy.tensormap::generic.release.gpu; fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&first)
               : "memory");
}

// Writes a copy of a 2-D tensor map that addresses the dense matrix at `source + offset`, whose rows have `length` elements.
template <class T, class Index>
INLINE void store_packed_tensor_map(u64& first, Shared<u64> draft, const TensorMap& map, const T* source, Index offset, Index length) {
  draft_map(draft, map);
  asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
               "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;"
               "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %3;"
               ::"r"(shared_address(draft, 0)), "l"(source + offset), "r"(int(length)), "l"(length * sizeof(T)) : "memory");
  publish_map(first, draft);
}

// Writes a copy of a tensor map whose dim DIM ends at `extent`, so that loads give zeros beyond it.
template <int DIM, class Index> INLINE void store_cropped_tensor_map(u64& first, Shared<u64> draft, const TensorMap& map, Index extent) {
  draft_map(draft, map);
  asm volatile("tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], %1, %2;"
               ::"r"(shared_address(draft, 0)), "n"(DIM), "r"(int(extent)) : "memory");
  publish_map(first, draft);
}

INLINE const TensorMap& tensor_map_at(const u64& first) { return reinterpret_cast<const TensorMap&>(first); }

template <class... Index> INLINE void tma_prefetch(const TensorMap& map, Index... corner) {
  ON_BOX("cp.async.bulk.prefetch.tensor.", ".L2.global ", "", "n"(0))
}

template <class T, class... Index>
INLINE void tma_load(Shared<T> target, int offset, Shared<u64> barriers, int at, const TensorMap& map, Index... corner) {
  ON_BOX("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7]",
         "r"(shared_address(target, offset)), "r"(shared_address(barriers, at)))
}

// Loads the box into each block of the cluster whose bit is set in `BLOCKS << first_block`, at the same offset and on the
// same barrier.
template <int BLOCKS, class T, class... Index>
INLINE void tma_load_multicast(Shared<T> target, int offset, Shared<u64> barriers, int at, int first_block, const TensorMap& map,
                               Index... corner) {
  ON_BOX("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ",
         ", [%7], %8", "r"(shared_address(target, offset)), "r"(shared_address(barriers, at)), "h"(u16(BLOCKS << first_block)))
}

// Each thread that wrote part of the source must have called `fence_proxy_async` after its writes.
template <class T, class... Index> INLINE void tma_store(Shared<T> source, int offset, const TensorMap& map, Index... corner) {
  ON_BOX("cp.async.bulk.tensor.", ".global.shared::cta.bulk_group ", ", [%6]", "r"(shared_address(source, offset)))
}

// Starts to add `count` floats to global memory, each atomically, flushing subnormal numbers to zero. Both addresses and the
// size are multiples of 16 bytes. It is fenced, committed and waited for like a `tma_store`.
template <class Index> INLINE void bulk_reduce_add(float* target, Index target_offset, Shared<float> source, int source_offset, int count) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(__cvta_generic_to_global(target + target_offset)), "r"(shared_address(source, source_offset)), "r"(count * 4)
               : "memory");
}

INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest PENDING commit groups of TMA stores have read their sources.
template <int PENDING> INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Stores four words at a 16-byte boundary in the shared memory of any block of the cluster.
template <class T> INLINE void store_words_in_block(Shared<T> target, int offset, int block_rank, const u32* words) {
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(remote_address(target + offset, block_rank)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// The reverse of `ldmatrix`.
template <bool TRANSPOSED, class T> INLINE void stmatrix(Shared<T> target, int offset, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(target, offset)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "C"(Transpose<TRANSPOSED>::FLAG) : "memory");
}

// Tensor cores. A whole warpgroup calls each of these.

// The descriptor of an operand in shared memory, whose layout is a `KMajor` or an `MNMajor`.
// `offset_16b` is the operand's start in units of 16 bytes, as in the descriptor, so that one addition steps to the next MMA's.
template <class Layout, class T> INLINE u64 matrix_descriptor(Shared<T> tile, int offset_16b) {
  constexpr u32 ROW = OperandRows<Layout, T>::BYTES, SWIZZLE = ROW == 128 ? 1 : ROW == 64 ? 2 : 3;
  const u32 start = (shared_address(tile, 0) & 0x3ffff) / 16 + offset_16b;
  return (start + ((Layout::TRANSPOSED ? Layout::GROUP_ROWS * ROW / 16 : 1) << 16)) | u64(8 * ROW / 16) << 32 | u64(SWIZZLE) << 62;
}

// Starts an MMA of 64 x K by K x N, where K spans 32 bytes, with both operands in shared memory. It adds to the
// accumulator if `accumulate`, and else overwrites it. Warp `w` has the 16 rows from `16 * w`. Of those, a lane's register
// `at + 4 * j + 2 * h + e` holds row `lane / 4 + 8 * h`, column `8 * j + 2 * (lane % 4) + e`.
template <int N, class ALayout, class BLayout, class A, class B, class D, int SIZE>
INLINE void wgmma_ss(Registers<D, SIZE>& accumulator, int at, Shared<A> a, int a_offset_16b, Shared<B> b, int b_offset_16b,
                     bool accumulate) {
  Wgmma<N>::template ss<Operands<A, B>, Immediates<A, sizeof(A), ALayout::TRANSPOSED, BLayout::TRANSPOSED>>(
      accumulator.words + at, matrix_descriptor<ALayout>(a, a_offset_16b),
      matrix_descriptor<BLayout>(b, b_offset_16b), accumulate);
}

// Like `wgmma_ss`, with A in the four words from element `a_at`. Word `2 * j + h` of a lane holds row `lane / 4 + 8 * h` of
// its warp's 16, and the 4 bytes along K from `16 * j + 4 * (lane % 4)`. So for a 16-bit type, 8 elements of an accumulator
// are an A fragment once they are rounded. The words are written before `wgmma_fence`, and not again until `wgmma_wait`.
template <int N, class BLayout, class A, int A_SIZE, class B, int SIZE>
INLINE void wgmma_rs(Registers<float, SIZE>& accumulator, int at, const Registers<A, A_SIZE>& a, int a_at, Shared<B> b,
                     int b_offset_16b, bool accumulate) {
  Wgmma<N>::template rs<Operands<A, B>, Immediates<A, sizeof(A), BLayout::TRANSPOSED>>(
      accumulator.words + at, a.words + a_at * int(sizeof(A)) / 4, matrix_descriptor<BLayout>(b, b_offset_16b), accumulate);
}

// Keeps the compiler from moving a read or a write of the registers across this point.
template <class T, int SIZE> INLINE void fence_operand(Registers<T, SIZE>& registers) {
#pragma unroll
  for (int w = 0; w < Registers<T, SIZE>::WORDS; ++w) asm volatile("" : "+r"(registers.words[w]) :: "memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING commit groups have read their operands and written their accumulators.
template <int PENDING> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
