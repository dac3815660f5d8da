// The inline PTX that matrix products need of sm_90a. Each name here has a twin in the emulator's file of the same name.
//
// Offsets into shared memory count elements. A box lies there row after row, and its rows of 32, 64 or 128 bytes are
// swizzled: bits 7 and up of an address flip as many bits from 4 up as stay within the row. Longer rows are not.
#pragma once
#include <hardware.cuh>

#include "memory.cuh"
#include "wgmma.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };
#define TENSOR_MAP const __grid_constant__ TensorMap

template <class T> INLINE u32 shared_address(Shared<T> array, int offset) {
  return u32(__cvta_generic_to_shared(array)) + offset * int(sizeof(T));
}

// Threads

// True in the first lane alone. The whole warp must ask.
INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }" : "=r"(chosen));
  return chosen;
}

INLINE void sync_warp() { __syncwarp(); }

// A loop that never repeats. It keeps ptxas from starting later work early, or that of a rare branch at all.
INLINE void scheduling_fence() {
  asm volatile("{ .reg .pred repeats; again: setp.ne.u32 repeats, %0, 0; @repeats nanosleep.u32 0; @repeats bra.uni again; }" ::"r"(hidden_zero()));
}

// The word, in a form that ptxas cannot know before this point.
INLINE u32 hidden(u32 word) {
  u32 time;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(time)::"memory");
  return word | (time & hidden_zero());
}

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

// A whole warpgroup gives up registers, or takes those that another has given up.
template <int COUNT> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The kernel may start while the one before it ends. It touches no global memory until this returns.
INLINE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// Barriers in shared memory. A phase ends once all its arrivals, and all the bytes that they announced, have come.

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

// Waits until the current phase has another parity. Phases count from 0, so at first parity 1 does not wait.
INLINE void mbarrier_wait(Shared<u64> barriers, int at, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(barriers, at)), "r"(parity) : "memory");
}

// Starts to copy one word. The thread's next `cp_async_mbarrier_arrive` arrives once it has come.
template <class T, class Index> INLINE void cp_async_word(Shared<T> target, int offset, const T* source, Index from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target, offset)), "l"(source + from) : "memory");
}

INLINE void cp_async_mbarrier_arrive(Shared<u64> barriers, int at) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barriers, at)) : "memory");
}

// The tensor memory accelerator. A box has one coordinate for each dim of its map, innermost first. What lies outside the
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

INLINE void draft_map(Shared<u64> draft, const TensorMap& map) {
#pragma unroll
  for (int i = 0; i < 16; ++i) draft[i] = map.opaque[i];
}

// Copies a draft to global memory. Once it returns, this thread may use that map.
INLINE void publish_map(u64& first, Shared<u64> draft) {
#pragma unroll
  for (int i = 0; i < 16; ++i) (&first)[i] = draft[i];
  asm volatile("fence.proxy.tensormap::generic.release.gpu; fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&first)
               : "memory");
}

// Writes a map of two dims that is like `map`, but for a dense matrix with rows of `length`.
template <class T, class Index>
INLINE void store_packed_tensor_map(u64& first, Shared<u64> draft, const TensorMap& map, const T* source, Index offset, Index length) {
  draft_map(draft, map);
  asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
               "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;"
               "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %3;"
               ::"r"(shared_address(draft, 0)), "l"(source + offset), "r"(int(length)), "l"(length * sizeof(T)) : "memory");
  publish_map(first, draft);
}

// Writes a map that is like `map`, but whose dim DIM ends at `extent`. Loads give zeros beyond that.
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

// Loads to the same place, and tells the same barrier, in each block of the cluster whose bit is set.
template <int BLOCKS, class T, class... Index>
INLINE void tma_load_multicast(Shared<T> target, int offset, Shared<u64> barriers, int at, const TensorMap& map, Index... corner) {
  ON_BOX("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ",
         ", [%7], %8", "r"(shared_address(target, offset)), "r"(shared_address(barriers, at)), "h"(u16(BLOCKS)))
}

// Each thread that wrote the source must have called `fence_proxy_async` since.
template <class T, class... Index> INLINE void tma_store(Shared<T> source, int offset, const TensorMap& map, Index... corner) {
  ON_BOX("cp.async.bulk.tensor.", ".global.shared::cta.bulk_group ", ", [%6]", "r"(shared_address(source, offset)))
}

INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest PENDING groups of stores have read their sources.
template <int PENDING> INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Four words, to an aligned place in the shared memory of any block of the cluster.
template <class T> INLINE void store_words_in_block(Shared<T> target, int offset, int block_rank, const u32* words) {
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(remote_address(target + offset, block_rank)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// A warp moves four 8 x 8 matrices of 16-bit elements. Lane `8 * m + r` names row `r` of matrix `m`, and word `m` of lane
// `4 * r + p` is pair `p` of that row, or if the matrices are turned, of column `r`.

template <bool TRANSPOSED> struct Turn { static constexpr char FLAG[] = ""; };
template <> struct Turn<true> { static constexpr char FLAG[] = ".trans"; };

template <bool TRANSPOSED, class T> INLINE void stmatrix(Shared<T> target, int offset, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(target, offset)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "C"(Turn<TRANSPOSED>::FLAG) : "memory");
}

template <bool TRANSPOSED, class T> INLINE void ldmatrix(u32* words, Shared<T> source, int offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4%5.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(source, offset)), "C"(Turn<TRANSPOSED>::FLAG) : "memory");
}

// Tensor cores. A whole warpgroup calls each of these.

// An operand has swizzled rows, in groups of 8. With a STRIP of 0 they have ROW_BYTES, along K. Otherwise it is transposed:
// a row has STRIP elements along M or N, and the next strip follows after 64 rows. Its start counts vectors of 16 bytes, as
// the instruction does, so that one addition leads from one product's to the next's.
template <int STRIP, int ROW_BYTES, class T> INLINE u64 matrix_descriptor(Shared<T> tile, int vector) {
  constexpr u32 ROW = STRIP ? STRIP * sizeof(T) : ROW_BYTES, SWIZZLE = ROW == 128 ? 1 : ROW == 64 ? 2 : 3;
  const u32 start = (shared_address(tile, 0) & 0x3ffff) / 16 + vector;
  return (start + ((STRIP ? 64 * ROW / 16 : 1) << 16)) | u64(8 * ROW / 16) << 32 | u64(SWIZZLE) << 62;
}

// Starts to multiply 64 x K by K x N, where K takes 32 bytes. Warp `w` gets rows from `16 * w`, and of those, register
// `at + 4 * j + 2 * h + e` of a lane gets row `lane / 4 + 8 * h`, column `8 * j + 2 * (lane % 4) + e`.
template <int N, int A_STRIP, int B_STRIP, int ROW_BYTES, class A, class B, int SIZE>
INLINE void wgmma_ss(Registers<float, SIZE>& sums, int at, Shared<A> a, int a_vector, Shared<B> b, int b_vector, bool adds) {
  Wgmma<N>::template issue<Operands<A, B>, Transposes<sizeof(A), A_STRIP != 0, B_STRIP != 0>>(
      sums.words + at, matrix_descriptor<A_STRIP, ROW_BYTES>(a, a_vector), matrix_descriptor<B_STRIP, ROW_BYTES>(b, b_vector), adds);
}

// Keeps the compiler from moving a use of the registers across this point.
template <int SIZE> INLINE void fence_operand(Registers<float, SIZE>& sums) {
#pragma unroll
  for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(sums.words[i]) :: "memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING groups have read their operands and written their sums.
template <int PENDING> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
