// Checks on data, and arithmetic on indices.
#pragma once
#include <hardware.cuh>

// Checks the bounds of an index that came from a tensor. Where the access is masked off, the index may hold anything.
INLINE i64 checked_index(i64 index, i64 extent, bool active) {
  if (active && u64(index) >= u64(extent)) index_out_of_range(index, extent);
  return active ? index : 0;
}

// Passes a value on, and traps if its condition fails where it is not masked off.
template <class T> INLINE T asserted(T value, bool holds, bool active, const char* message) {
  if (active && !holds) assertion_failed(message);
  return value;
}

// Returns the value. The other argument is only evaluated, for the sake of the check inside it.
template <class T, class Checked> INLINE T first(T value, Checked) { return value; }

// Division of indices that are not negative. Unsigned division takes fewer instructions.
template <class A, class B> INLINE auto udiv(A a, B b) {
  using Index = decltype(a + b);
  return Index(Bits<Index>(a) / Bits<Index>(b));
}

template <class A, class B> INLINE auto umod(A a, B b) {
  using Index = decltype(a + b);
  return Index(Bits<Index>(a) % Bits<Index>(b));
}

// `umod` for an `a` below twice `b`.
template <class A, class B> INLINE auto wrapped(A a, B b) {
  using Index = decltype(a + b);
  const Bits<Index> once = a, twice = once - Bits<Index>(b);
  return Index(once < twice ? once : twice);
}
