// The atomic updates of global memory that take more than one instruction.
#pragma once
#include <hardware.cuh>

#include "memory.cuh"

template <class Memory> using Element = typename ElementType<Memory>::type;

// Like store_vector, but adds the floats to what is there.
template <int W, int N, class Memory, class Index>
INLINE void atomic_add_vector(Memory target, Index offset, const Registers<float, N>& terms, int at) {
  if constexpr (W == 2) {
    atomic_add(target, offset, terms.get(at)), atomic_add(target, offset + 1, terms.get(at + 1));
  } else {
#pragma unroll
    for (int i = at; i < at + W; i += 4)
      atomic_add_four(target, offset + i - at, terms.get(i), terms.get(i + 1), terms.get(i + 2), terms.get(i + 3));
  }
}

template <class Memory, class Index> INLINE void atomic_mul(Memory target, Index offset, Element<Memory> value) {
  using T = Element<Memory>;
  Bits<T> found = bits_of(load_relaxed(target, offset)), old;
  do {
    old = found;
    const Bits<T> product = is_integer<T> ? old * bits_of(value) : bits_of(bit_cast<T>(old) * value);
    found = compare_and_swap(target, offset, old, product);
  } while (found != old);
}

// An element only moves one way, so a value that does not beat an earlier state of it needs no atomic, and most do not.
//
// Floats that are not negative are ordered as signed integers, and negative ones as unsigned integers in reverse. A new
// NaN takes the bits that win in both orders. Every thread sees one that was there from the start, and leaves it.
template <bool MAXIMUM, class Memory, class Index, class T> INLINE void atomic_extreme(Memory target, Index offset, T value) {
  const T seen = load_relaxed(target, offset);
  if (seen != seen || (MAXIMUM ? value < seen : value > seen) || bits_of(value) == bits_of(seen)) return;
  const Bits<T> bits = value != value ? Bits<T>(-1) >> int(MAXIMUM) : bits_of(value);
  if (is_integer<T> || SignedBits<T>(bits) >= 0) {
    if constexpr (MAXIMUM) atomic_max_bits(target, offset, SignedBits<T>(bits));
    else atomic_min_bits(target, offset, SignedBits<T>(bits));
  } else {
    if constexpr (MAXIMUM) atomic_min_bits(target, offset, bits);
    else atomic_max_bits(target, offset, bits);
  }
}

template <class Memory, class Index> INLINE void atomic_maximum(Memory target, Index offset, Element<Memory> value) {
  atomic_extreme<true>(target, offset, value);
}

template <class Memory, class Index> INLINE void atomic_minimum(Memory target, Index offset, Element<Memory> value) {
  atomic_extreme<false>(target, offset, value);
}
