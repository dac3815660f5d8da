// Random numbers as pure functions of a seed, an offset, a counter, and a lane among that counter's elements.
// Each call spells out a whole Philox. Once a vector is unrolled its lanes are constants, and the compiler shares one
// Philox among them. Every function is a template, so a kernel that draws nothing pays only for parsing.
#pragma once
#include <hardware.cuh>

#include "polynomial.cuh"

struct RandomWords { u32 x, y, z, w; };

// Philox4x32-7. Seven rounds pass BigCrush (Salmon et al., 2011). The usual ten make a dropout bound by arithmetic.
template <class Index> INLINE RandomWords philox(u64 seed, u64 offset, Index counter) {
  const u64 position = Bits<Index>(counter);
  RandomWords state = {u32(offset), u32(offset >> 32), u32(position), u32(position >> 32)};
  u32 low_key = u32(seed), high_key = u32(seed >> 32);
#pragma unroll
  for (int round = 0; round < 7; ++round, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    constexpr u32 FIRST = 0xd2511f53, SECOND = 0xcd9e8d57;
    state = {multiply_high(state.z, SECOND) ^ state.y ^ low_key, state.z * SECOND,
             multiply_high(state.x, FIRST) ^ state.w ^ high_key, state.x * FIRST};
  }
  return state;
}

template <class Index> INLINE u32 random_word(u64 seed, u64 offset, Index counter, int lane) {
  const RandomWords words = philox(seed, offset, counter);
  return lane == 0 ? words.x : lane == 1 ? words.y : lane == 2 ? words.z : words.w;
}

// A multiple of 2^-24 or of 2^-53, in [0, 1). An integer takes all its values.
template <class T, class Index> INLINE T uniform(u64 seed, u64 offset, Index counter, int lane) {
  if constexpr (is_same<T, float>) {
    return T(random_word(seed, offset, counter, lane) >> 8) * 0x1p-24f;
  } else {
    const RandomWords words = philox(seed, offset, counter);
    const u64 bits = lane == 0 ? u64(words.y) << 32 | words.x : u64(words.w) << 32 | words.z;
    if constexpr (is_same<T, double>) return T(bits >> 11) * 0x1p-53;
    else return T(bits);
  }
}

// `uniform<float>(...) < bound` and `> bound`. Converting the bound leaves each element one integer comparison.
template <class Index> INLINE bool uniform_below(u64 seed, u64 offset, Index counter, int lane, float bound) {
  const bool some = bound > 0, all = bound > 1 - 0x1p-24f;
  const u32 limit = some && !all ? u32(ceil(bound * 0x1p24f)) << 8 : 0;
  return all | (random_word(seed, offset, counter, lane) < limit);
}

template <class Index> INLINE bool uniform_above(u64 seed, u64 offset, Index counter, int lane, float bound) {
  const bool some = bound < 1, all = bound < 0;
  const u32 limit = some && !all ? u32(bound * 0x1p24f) << 8 | 0xff : ~0u;
  return all | (random_word(seed, offset, counter, lane) > limit);
}

// The sine of `phase / 2^32` of a turn. The library's `sin` would bring a long path for huge angles to every element.
template <class Word> INLINE float sine_of_phase(Word phase) {
  const float x = multiply_add(fabs(float(i32(phase + (1u << 30)))), 0x1p-31f, -0.5f);
  // Taylor's series of sin(pi x), for x within 1/2 of zero.
  return x * polynomial(x * x, 3.14159265f, -5.16771278f, 2.55016404f, -0.59926453f, 0.08214589f, -0.00737043f, 0.00046630f);
}

// Box-Muller: two neighbouring lanes share a radius and an angle, and take its sine and its cosine.
template <class T, class Index> INLINE T normal(u64 seed, u64 offset, Index counter, int lane) {
  if constexpr (is_same<T, float>) {
    const RandomWords words = philox(seed, offset, counter);
    const T tail = T((lane < 2 ? words.x : words.z) | 1) * 0x1p-32f;
    const u32 phase = (lane < 2 ? words.y : words.w) & ~0xffu;
    return sqrt(-2 * log(tail)) * sine_of_phase<Bits<T>>(phase + (u32(lane & 1) << 30));
  } else {
    const T tail = 1 - uniform<T>(seed, offset, counter, 0);
    const T angle = uniform<T>(seed, offset, counter, 1) * 6.283185307179586;
    return sqrt(-2 * log(tail)) * (lane == 0 ? sin(angle) : cos(angle));
  }
}
