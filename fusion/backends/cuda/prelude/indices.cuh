// Checks on data, and arithmetic on indices.
#pragma once
#include <hardware.cuh>

// An index that came from a tensor. Where the access is masked off, the index may hold anything.
INLINE i64 checked_index(i64 index, i64 extent, bool active) {
  if (active && u64(index) >= u64(extent)) index_out_of_range(index, extent);
  return active ? index : 0;
}

// A value that must meet a condition. Where it is masked off, it need not.
template <class T> INLINE T asserted(T value, bool holds, bool active, const char* message) {
  if (active && !holds) assertion_failed(message);
  return value;
}

// The value alone. The other argument is there to be evaluated, for its check.
template <class T, class Checked> INLINE T first(T value, Checked) { return value; }

// Division of indices that are not negative. Told so, the compiler needs fewer instructions.
template <class A, class B> INLINE auto udiv(A a, B b) {
  using Index = decltype(a + b);
  return Index(Bits<Index>(a) / Bits<Index>(b));
}

template <class A, class B> INLINE auto umod(A a, B b) {
  using Index = decltype(a + b);
  return Index(Bits<Index>(a) % Bits<Index>(b));
}
