// Horner's rule, in FMAs. The coefficients start with the constant term.
#pragma once
#include <hardware.cuh>

INLINE float polynomial(float, float coefficient) { return coefficient; }

template <class... Higher> INLINE float polynomial(float x, float coefficient, Higher... higher) {
  return multiply_add(polynomial(x, higher...), x, coefficient);
}
