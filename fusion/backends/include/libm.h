// The math functions that NVRTC has built in. Including <cmath> would take longer than compiling most kernels.
#pragma once

// As templates, these give way to any plain function of the same name, such as one that has a SIMD form.
#define UNARY(name)                                                         \
  template <int = 0> float name(float x) { return __builtin_##name##f(x); } \
  template <int = 0> double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                                    \
  template <int = 0> float name(float a, float b) { return __builtin_##name##f(a, b); } \
  template <int = 0> double name(double a, double b) { return __builtin_##name(a, b); }

UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh)
UNARY(cos) UNARY(cosh) UNARY(sin) UNARY(sinh) UNARY(tan) UNARY(tanh)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2)
UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(sqrt) UNARY(fabs)
UNARY(ceil) UNARY(floor) UNARY(trunc) UNARY(rint)
BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(nextafter) BINARY(pow)

#undef UNARY
#undef BINARY

namespace inverse {

constexpr double PI = 3.141592653589793, HALF_ROOT_PI = 0.886226925452758;
constexpr int NEWTON_STEPS = 6;

// Solves erf(x) = y, for |y| <= 1/2.
inline double invert_erf(double y) {
  double x = y * HALF_ROOT_PI;
  for (int step = 0; step < NEWTON_STEPS; ++step) x -= (erf(x) - y) * HALF_ROOT_PI * exp(x * x);
  return x;
}

// Solves erfc(x) = y, for y <= 1/2. It works on logarithms, where the tail is nearly a parabola.
inline double invert_erfc(double y) {
  if (y == 0) return __builtin_inf();
  const double target = log(y);
  double x = sqrt(-target - log(-PI * target) / 2);
  for (int step = 0; step < NEWTON_STEPS; ++step) {
    const double reached = log(erfc(x));
    x += (reached - target) * HALF_ROOT_PI * exp(reached + x * x);
  }
  return x;
}

}  // namespace inverse

inline double erfinv(double y) {
  return fabs(y) <= 0.5 ? inverse::invert_erf(y) : copysign(inverse::invert_erfc(1 - fabs(y)), y);
}
inline double erfcinv(double y) { return y < 0.5 ? inverse::invert_erfc(y) : erfinv(1 - y); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline float erfinv(float y) { return float(erfinv(double(y))); }
inline float erfcinv(float y) { return float(erfcinv(double(y))); }
template <int = 0> float rsqrt(float x) { return float(rsqrt(double(x))); }
