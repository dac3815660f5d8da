// Reductions and scans across the lanes of a warp.
#pragma once
#include <hardware.cuh>

#include "arithmetic.cuh"

struct Sum { template <class T> static INLINE T join(T a, T b) { return a + b; } };
struct Prod { template <class T> static INLINE T join(T a, T b) { return a * b; } };
struct Max { template <class T> static INLINE T join(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> static INLINE T join(T a, T b) { return minimum(a, b); } };
struct Logsumexp { template <class T> static INLINE T join(T a, T b) { return logaddexp(a, b); } };

// Combines the values of LANES lanes that lie STRIDE apart. Each of them gets the result. The whole warp must call it.
template <class Op, int LANES, int STRIDE, class T> INLINE T warp_reduce(T value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value = Op::join(value, shuffle_xor(value, distance * STRIDE));
  return value;
}

// Like warp_reduce, but each lane gets the result up to and including its own value. `thread` counts through the block.
template <class Op, int LANES, int STRIDE, class T> INLINE T warp_scan(T value, int thread) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const T earlier = shuffle(value, thread - distance * STRIDE);
    if (thread / STRIDE % LANES >= distance) value = Op::join(earlier, value);
  }
  return value;
}
