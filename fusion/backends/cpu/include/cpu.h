// Everything that a generated CPU kernel may use.
#pragma once
#include "threads.h"

#include "arithmetic.cuh"
#include "indices.cuh"
#include "numbers.cuh"
#include "random.cuh"

#define KERNEL extern "C" __attribute__((visibility("default")))
#define BLOCK static inline __attribute__((flatten))

template <class T> using Global = T* __restrict__;

template <class T> INLINE T clamped(i64 x) {
  constexpr i64 MOST = Bits<T>(-1) >> 1;
  return T(x > MOST ? MOST : x < -MOST - 1 ? -MOST - 1 : x);
}

// Keeps the loop that it is in from being vectorised.
INLINE void keep_scalar() { asm volatile(""); }

// N values of one thread. The compiler keeps a few in registers, and the rest lie in the cache.
template <class T, int N> struct Registers {
  alignas(64) T values[N];

  template <class Index> INLINE T get(Index at) const { return values[at]; }
  template <class Index> INLINE void set(Index at, Plain<T> value) { values[at] = value; }
};

// One thread makes all of a scatter's updates.
template <class T, class Index> INLINE void atomic_add(T* target, Index offset, Plain<T> value) {
  if constexpr (is_integer<T>) target[offset] = T(Bits<T>(target[offset]) + Bits<T>(value));
  else target[offset] += value;
}

template <class T, class Index> INLINE void atomic_mul(T* target, Index offset, Plain<T> value) {
  if constexpr (is_integer<T>) target[offset] = T(Bits<T>(target[offset]) * Bits<T>(value));
  else target[offset] *= value;
}

template <class T, class Index> INLINE void atomic_maximum(T* target, Index offset, Plain<T> value) {
  target[offset] = maximum(target[offset], value);
}

template <class T, class Index> INLINE void atomic_minimum(T* target, Index offset, Plain<T> value) {
  target[offset] = minimum(target[offset], value);
}

// A mask, where GCC would make a branch of the choice and then fail to vectorise around it.
template <> INLINE float convert<float, bool>(bool x) { return bit_cast<float>(-i32(x) & bit_cast<i32>(1.0f)); }
