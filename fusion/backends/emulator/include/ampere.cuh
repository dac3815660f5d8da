// The host twin of the prelude's ampere.cuh.
#pragma once
#include <hardware.cuh>

#include "memory.cuh"

template <class Source> inline void cp_async_streaming(Shared<i32> target, int offset, Source source, i64 from, bool is_real) {
  u32 words[4] = {};
  if (is_real) load_words<16>(words, source, from);
  emulator::machine->cp_async(target.array, offset, words, 4);
}

template <class Source> inline void cp_async_element(Shared<i32> target, int offset, Source source, i64 from) {
  u32 word;
  load_words<4>(&word, source, from - i64(u64(&source[from]) % 4 / sizeof source[from]));
  emulator::machine->cp_async(target.array, offset, &word, 1);
}

inline void cp_async_commit() { emulator::machine->cp_async_commit(); }
template <int PENDING> inline void cp_async_wait() { emulator::machine->cp_async_wait(PENDING); }

template <class T> inline float half_of(u32 word, int half) { return widen(T{u16(word >> 16 * half)}); }

template <class T, int SIZE, int B_SIZE>
inline void mma_sync(Registers<float, SIZE>& accumulator, int at, const Registers<i32, 4>& a, const Registers<i32, B_SIZE>& b, int b_at,
                     int line = __builtin_LINE()) {
  float totals[4], left[8], right[4];
  for (int i = 0; i < 8; ++i) left[i] = half_of<T>(a.get(i / 2), i % 2);
  for (int i = 0; i < 4; ++i) right[i] = half_of<T>(b.get(b_at + i / 2), i % 2), totals[i] = accumulator.get(at + i);
  emulator::machine->mma_sync(totals, left, right, line);
  for (int i = 0; i < 4; ++i) accumulator.set(at + i, totals[i]);
}

// Rounding to a float first changes no sum and no product of two 16-bit values, and kernels compute nothing else with it.
template <class T> inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto result = [&](int half) { return multiply_add(half_of<T>(a, half), half_of<T>(b, half), half_of<T>(c, half)); };
  return narrow_pair<T>(result(0), result(1));
}

template <int BYTE> inline float widen_e4m3_byte(u32 word) { return cvt_from_e4m3(u8(word >> BYTE * 8)); }
