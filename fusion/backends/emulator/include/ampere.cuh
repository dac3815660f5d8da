// The host twin of the prelude's ampere.cuh.
#pragma once
#include <hardware.cuh>

#include "memory.cuh"

namespace emulator {

template <class T>
constexpr OperandType operand_type = is_same<T, bf16>   ? OperandType::bf16
                                     : is_same<T, f16>  ? OperandType::f16
                                     : is_same<T, e4m3> ? OperandType::e4m3
                                     : is_same<T, e5m2> ? OperandType::e5m2
                                     : is_same<T, i8>   ? OperandType::s8
                                                        : OperandType::tf32;

}  // namespace emulator

// Threads

inline void sync_warp(int line = __builtin_LINE()) { emulator::machine->sync_warp(line); }

inline i32 ballot(bool holds, int line = __builtin_LINE()) { return emulator::machine->ballot(holds, line); }

// The host's builtins may call libgcc, which kernels are not linked with.
inline int population_count(i32 mask) { return mask ? 1 + population_count(mask & (mask - 1)) : 0; }
inline int lowest_set_bit(i32 mask) { return mask ? population_count(~mask & (mask - 1)) : -1; }

inline void named_barrier_sync(int id, int threads, int line = __builtin_LINE()) {
  emulator::machine->named_barrier(id, threads, true, line);
}

inline void named_barrier_arrive(int id, int threads, int line = __builtin_LINE()) {
  emulator::machine->named_barrier(id, threads, false, line);
}

inline void scheduling_fence() {}
inline u32 hidden(u32 word) { return word; }

template <class T, class Source> inline void load_early(T& value, Source source, i64 offset) { value = source[offset]; }

template <class T> inline T opaque(T x) { return x; }
template <class A, class B, class C> inline auto split_offset(A rest, B flips, C immediate) { return (rest ^ flips) + immediate; }

// One thread runs at a time.
template <class T> inline void fence_device(Global<T>) {}
inline i32 atomic_increment(Global<i32> counters, i64 at) { return counters[at]++; }

// Asynchronous copies

template <class T, class Source> inline void cp_async_word(Shared<T> target, int offset, Source source, i64 from) {
  u32 word;
  load_words<4>(&word, source, from);
  emulator::machine->cp_async(target.array, offset, &word, 1);
}

template <class T, class Source> inline void cp_async_vector(Shared<T> target, int offset, Source source, i64 from, bool is_real) {
  u32 words[4] = {};
  if (is_real) load_words<16>(words, source, from);
  emulator::machine->cp_async(target.array, offset, words, 4);
}

template <class T, class Source> inline void cp_async_prefix(Shared<T> target, int offset, Source source, i64 from, int count) {
  u32 words[4] = {};
  if (count < 0 || count * sizeof(T) > 16) emulator::machine->trap("a cp.async of 16 bytes cannot read %d elements", count);
  if (count && u64(&source[from]) % 16) emulator::machine->trap("misaligned cp.async from offset %lld", from);
  for (int i = 0; i < count; ++i) __builtin_memcpy(reinterpret_cast<T*>(words) + i, &source[from + i], sizeof(T));
  emulator::machine->cp_async(target.array, offset, words, 4);
}

template <class Source> inline void cp_async_streaming(Shared<i32> target, int offset, Source source, i64 from, bool is_real) {
  cp_async_vector(target, offset, source, from, is_real);
}

template <class Source> inline void cp_async_element(Shared<i32> target, int offset, Source source, i64 from) {
  u32 word;
  load_words<4>(&word, source, from - i64(u64(&source[from]) % 4 / sizeof source[from]));
  emulator::machine->cp_async(target.array, offset, &word, 1);
}

inline void cp_async_commit() { emulator::machine->cp_async_commit(); }
template <int PENDING> inline void cp_async_wait() { emulator::machine->cp_async_wait(PENDING); }

// Tensor cores

template <bool TRANSPOSED, class T> inline void ldmatrix(u32* words, Shared<T> source, int offset, int line = __builtin_LINE()) {
  emulator::machine->move_matrices({source.array, offset}, words, TRANSPOSED, emulator::Access::read, line);
}

inline u32 and_xor(u32 a, u32 b, u32 c) { return (a & b) ^ c; }

template <class A, class B> inline void mma_m16n8(u32* d, const u32* a, const u32* b, int line = __builtin_LINE()) {
  emulator::machine->mma_sync(d, a, b, emulator::operand_type<A>, emulator::operand_type<B>, line);
}

// Ties go away from zero.
inline u32 round_to_tf32(u32 word) {
  const u32 magnitude = word & 0x7fffffff;
  return magnitude > 0x7f800000 ? 0x7fffe000 : (word + 0x1000) & ~0x1fffu;
}

template <class T, int SIZE, int B_SIZE>
inline void mma_sync(Registers<float, SIZE>& accumulator, int at, const Registers<i32, 4>& a, const Registers<i32, B_SIZE>& b, int b_at,
                     int line = __builtin_LINE()) {
  check_registers(at, 4, SIZE), check_registers(b_at, 2, B_SIZE);
  mma_m16n8<T, T>(accumulator.words + at, a.words, b.words + b_at, line);
}

template <class T> inline float half_of(u32 word, int half) { return widen(T{u16(word >> 16 * half)}); }

// Rounding to a float first changes no sum and no product of two 16-bit values, and kernels compute nothing else with it.
template <class T> inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto result = [&](int half) { return multiply_add(half_of<T>(a, half), half_of<T>(b, half), half_of<T>(c, half)); };
  return narrow_pair<T>(result(0), result(1));
}

template <int BYTE> inline float widen_e4m3_byte(u32 word) { return cvt_from_e4m3(u8(word >> BYTE * 8)); }
