// Everything that a generated kernel may use. Only hardware.cuh knows about the GPU: the emulator puts a twin of it
// first on the include path, which is why it is named in angle brackets.
#pragma once
#include <hardware.cuh>

#include "arithmetic.cuh"
#include "atomics.cuh"
#include "indices.cuh"
#include "memory.cuh"
#include "numbers.cuh"
#include "random.cuh"
#include "reduce.cuh"
