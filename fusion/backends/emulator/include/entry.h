// Included ahead of each kernel: the prelude, and what it takes to call a kernel that uses it.
#pragma once
#include "prelude.cuh"

// The prelude's templates would deduce SharedElement<T> where the GPU has a T. These overloads read the element first.
#define UNARY(function) \
  template <class T> inline T function(SharedElement<T> x) { return function(x.operator T()); }
#define BINARY(function)                                                                                     \
  template <class T> inline T function(SharedElement<T> a, T b) { return function(a.operator T(), b); }      \
  template <class T> inline T function(SharedElement<T> a, const SharedElement<T>& b) { return function(a, T(b)); }

UNARY(absolute) UNARY(signum) UNARY(sigmoid)
BINARY(minimum) BINARY(maximum) BINARY(power) BINARY(gcd)
BINARY(quotient) BINARY(truncated_mod) BINARY(floored_mod) BINARY(floored_div)
BINARY(shift_left) BINARY(shift_right) BINARY(shift_right_logical)

#undef UNARY
#undef BINARY

template <class To, class T> inline To convert(SharedElement<T> x) { return convert<To>(x.operator T()); }
template <class To, class T> inline To bit_cast(SharedElement<T> x) { return bit_cast<To>(x.operator T()); }

template <class T> inline T shuffle(SharedElement<T> x, int lane, int line = __builtin_LINE()) {
  return shuffle(x.operator T(), lane, line);
}

template <class T> inline T shuffle_xor(SharedElement<T> x, int lane_mask, int line = __builtin_LINE()) {
  return shuffle_xor(x.operator T(), lane_mask, line);
}

// Twins of what jobs.cuh asks of the GPU.
#define GRID_CONSTANT(Type) const Type&
template <class T> inline Global<T> in_global_memory(Global<T> tensor) { return tensor; }

namespace emulator {

// A GPU launch copies bytes, so a scalar argument must have its parameter's very type.
template <class T> struct Scalar {
  const Argument& argument;

  template <class Parameter> operator Parameter() const {
    static_assert(is_same<T, Parameter>, "the kernel's signature and its format string differ in a scalar's type");
    return bit_cast<T>(Bits<T>(argument.bits));
  }
};

// The bytes of a struct. Where the GPU has a tensor's address, they hold the address of its Argument.
struct Opaque {
  const Argument& argument;

  template <class Parameter> operator const Parameter&() const {
    if (argument.span_bytes != sizeof(Parameter))
      machine->trap("%s takes %d bytes, but got %lld", argument.name, int(sizeof(Parameter)), argument.span_bytes);
    return *reinterpret_cast<const Parameter*>(argument.bits);
  }
};

}  // namespace emulator

#define EMULATOR_ENTRY(call)                                                              \
  extern "C" __attribute__((visibility("default"))) void emulator_entry(                  \
      const emulator::Machine* current_machine, const emulator::Argument* arguments) {    \
    emulator::machine = current_machine;                                                  \
    call;                                                                                 \
  }
