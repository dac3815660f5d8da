// The host twin of the prelude's hopper.cuh. The runtime does the work, as it is optimised and compiled only once.
#pragma once
#include <ampere.cuh>
#include <hardware.cuh>

#include "hopper_machine.h"
#include "memory.cuh"
#include "operand_layouts.cuh"

using emulator::TensorMap;
#define TENSOR_MAP const TensorMap&

namespace emulator {

inline const Hopper& hopper() { return *machine->hopper; }

// An offset that also records the caller's line. A function that ends in a parameter pack can have no default argument for it.
struct Offset {
  i64 value;
  int line;

  Offset(i64 value, int line = __builtin_LINE()) : value(value), line(line) {}
};

template <class... Index> inline Box box_at(const TensorMap& map, Index... corner) {
  static_assert(sizeof...(corner) >= 1 && sizeof...(corner) <= MAX_RANK, "a box has 1 to 5 coordinates");
  return {map, sizeof...(corner), {int(corner)...}};
}

template <int COUNT> inline void set_registers(bool grows, int line) {
  static_assert(COUNT >= 24 && COUNT <= 256 && COUNT % 8 == 0, "a thread has 24 to 256 registers, in steps of 8");
  hopper().set_registers(COUNT, grows, line);
}

template <class Layout, class T> inline Descriptor descriptor(Shared<T> tile, int vector) {
  return {{tile.array, vector * int(16 / sizeof(T))}, OperandRows<Layout, T>::BYTES, Layout::GROUP_ROWS};
}

template <int N, class A, class B, class D, int SIZE>
inline void issue_wgmma(Registers<D, SIZE>& accumulator, int at, const u32* a_fragment, const Descriptor& a,
                        const Descriptor& b, bool accumulate, int line) {
  static_assert(N == 8 || (N >= 16 && N <= 256 && N % 16 == 0), "wgmma.cuh has no instruction for this N");
  static_assert((is_same<A, B> && is_one_of<A, bf16, f16, float, i8>) || (is_one_of<A, e4m3, e5m2> && is_one_of<B, e4m3, e5m2>),
                "wgmma.cuh has no instruction for these types");
  static_assert(is_same<A, i8> ? is_same<D, i32> : is_same<D, float>, "wgmma accumulates int8 in int32, and floats in FP32");
  check_registers(at, 4, SIZE);
  check_registers(at + N / 2 - 4, 4, SIZE);
  hopper().wgmma({N, operand_type<A>, operand_type<B>, a_fragment, a, b, accumulate, accumulator.words + at}, line);
}

}  // namespace emulator

// Threads

inline bool elect_one(int line = __builtin_LINE()) { return emulator::hopper().elect_one(line); }

template <int COUNT> inline void setmaxnreg_dec(int line = __builtin_LINE()) { emulator::set_registers<COUNT>(false, line); }
template <int COUNT> inline void setmaxnreg_inc(int line = __builtin_LINE()) { emulator::set_registers<COUNT>(true, line); }

// mbarriers

inline void mbarrier_init(Shared<u64> barriers, int at, int arrivals) {
  emulator::hopper().mbarrier_init({barriers.array, at}, arrivals);
}

inline void fence_mbarrier_init() { emulator::hopper().fence_mbarrier_init(); }

inline void mbarrier_arrive(Shared<u64> barriers, int at, int line = __builtin_LINE()) {
  emulator::hopper().mbarrier_arrive({barriers.array, at}, emulator::OWN_BLOCK, 0, line);
}

inline void mbarrier_arrive_remote(Shared<u64> barriers, int at, int block_rank, int line = __builtin_LINE()) {
  emulator::hopper().mbarrier_arrive({barriers.array, at}, block_rank, 0, line);
}

inline void mbarrier_arrive_expect_tx(Shared<u64> barriers, int at, int bytes, int line = __builtin_LINE()) {
  emulator::hopper().mbarrier_arrive({barriers.array, at}, emulator::OWN_BLOCK, bytes, line);
}

inline void mbarrier_wait(Shared<u64> barriers, int at, int parity, int line = __builtin_LINE()) {
  emulator::hopper().mbarrier_wait({barriers.array, at}, parity, line);
}

// The tensor cores may read what the copies wrote once the barrier's phase has ended, as they may after a TMA load.
inline void cp_async_mbarrier_arrive(Shared<u64> barriers, int at, int line = __builtin_LINE()) {
  cp_async_commit();
  cp_async_wait<0>();
  emulator::hopper().fence_proxy_async();
  mbarrier_arrive(barriers, at, line);
}

// TMA

inline void prefetch_tensor_map(const TensorMap&) {}

template <class T> inline void store_packed_tensor_map(u64& first, Shared<u64>, const TensorMap& map, Global<T> source, i64 offset, i64 length) {
  static_assert(sizeof(TensorMap) <= 128, "a map has 128 bytes");
  TensorMap made = map;
  source[offset + length * map.extents[1] - 1];  // This traps if the matrix leaves the tensor.
  made.address = (u8*)&source[offset], made.extents[0] = length, made.stride_bytes[1] = length * sizeof(T);
  __builtin_memcpy(&first, &made, sizeof made);
}

template <int DIM> inline void store_cropped_tensor_map(u64& first, Shared<u64>, const TensorMap& map, i64 extent) {
  if (extent < 1 || extent > i64(map.extents[DIM])) emulator::machine->trap("a map cannot be cropped to %lld", extent);
  TensorMap made = map;
  made.extents[DIM] = extent;
  __builtin_memcpy(&first, &made, sizeof made);
}

inline TensorMap tensor_map_at(const u64& first) {
  TensorMap map;
  __builtin_memcpy(&map, &first, sizeof map);
  return map;
}

template <class... Index> inline void tma_prefetch(const TensorMap& map, Index... corner) {
  emulator::hopper().check_box(emulator::box_at(map, corner...));
}

template <int BLOCKS, class T, class... Index>
inline void tma_load_multicast(Shared<T> target, emulator::Offset offset, Shared<u64> barriers, int at, int first_block,
                               const TensorMap& map, Index... corner) {
  emulator::hopper().tma_load({target.array, offset.value}, {barriers.array, at}, emulator::box_at(map, corner...),
                              first_block ? BLOCKS << first_block : BLOCKS, offset.line);
}

template <class T, class... Index>
inline void tma_load(Shared<T> target, emulator::Offset offset, Shared<u64> barriers, int at, const TensorMap& map,
                     Index... corner) {
  tma_load_multicast<emulator::OWN_BLOCK>(target, offset, barriers, at, 0, map, corner...);
}

template <class T, class... Index>
inline void tma_store(Shared<T> source, emulator::Offset offset, const TensorMap& map, Index... corner) {
  emulator::hopper().tma_store({source.array, offset.value}, emulator::box_at(map, corner...), offset.line);
}

inline void bulk_reduce_add(Global<float> target, i64 target_offset, Shared<float> source, int source_offset, int count,
                            int line = __builtin_LINE()) {
  const float* const values = emulator::hopper().start_bulk_reduction({source.array, source_offset}, count, line);
  float* const totals = static_cast<float*>(target.address(target_offset, count, emulator::Access::write));
  for (int i = 0; i < count; ++i) totals[i] = add_flushing(totals[i], values[i]);
}

inline void fence_proxy_async() { emulator::hopper().fence_proxy_async(); }
inline void tma_store_commit() { emulator::hopper().tma_store_commit(); }
template <int PENDING> inline void tma_store_wait() { emulator::hopper().tma_store_wait(PENDING); }

template <class T>
inline void store_words_in_block(Shared<T> target, int offset, int block_rank, const u32* words, int line = __builtin_LINE()) {
  __builtin_memcpy(emulator::machine->remote_address(target.array, offset, 16 / sizeof(T), block_rank, line), words, 16);
}

// stmatrix

template <bool TRANSPOSED, class T>
inline void stmatrix(Shared<T> target, int offset, const u32* words, int line = __builtin_LINE()) {
  emulator::machine->move_matrices({target.array, offset}, const_cast<u32*>(words), TRANSPOSED, emulator::Access::write, line);
}

// Tensor cores

template <int N, class ALayout, class BLayout, class A, class B, class D, int SIZE>
inline void wgmma_ss(Registers<D, SIZE>& accumulator, int at, Shared<A> a, int a_offset_16b, Shared<B> b, int b_offset_16b,
                     bool accumulate, int line = __builtin_LINE()) {
  using namespace emulator;
  issue_wgmma<N, A, B>(accumulator, at, nullptr, descriptor<ALayout>(a, a_offset_16b),
                       descriptor<BLayout>(b, b_offset_16b), accumulate, line);
}

template <int N, class BLayout, class A, int A_SIZE, class B, int SIZE>
inline void wgmma_rs(Registers<float, SIZE>& accumulator, int at, const Registers<A, A_SIZE>& a, int a_at, Shared<B> b,
                     int b_offset_16b, bool accumulate, int line = __builtin_LINE()) {
  using namespace emulator;
  check_registers(a_at, 16 / sizeof(A), A_SIZE);
  issue_wgmma<N, A, B>(accumulator, at, a.words + a_at * sizeof(A) / 4, {}, descriptor<BLayout>(b, b_offset_16b),
                       accumulate, line);
}

// The runtime looks at a thread's registers in its stack, so the host's compiler must have put them there by now.
template <class T, int SIZE> inline void fence_operand(Registers<T, SIZE>& registers) {
  asm volatile("" ::"r"(registers.words) : "memory");
}

inline void wgmma_fence(int line = __builtin_LINE()) { emulator::hopper().wgmma_fence(line); }
inline void wgmma_commit(int line = __builtin_LINE()) { emulator::hopper().wgmma_commit(line); }
template <int PENDING> inline void wgmma_wait(int line = __builtin_LINE()) { emulator::hopper().wgmma_wait(PENDING, line); }
