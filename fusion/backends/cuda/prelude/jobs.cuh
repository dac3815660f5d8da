// One launch that runs many jobs. Its only parameter is a table with a row for each, and each block works on one row.
#pragma once
#include <hardware.cuh>

// The emulator has its own GRID_CONSTANT and in_global_memory, in entry.h.
#ifndef GRID_CONSTANT
// A parameter that is read where the launch put it. Any other would be copied to local memory to be indexed.
#define GRID_CONSTANT(Type) const __grid_constant__ Type

// The compiler does not know which memory a pointer from a table is in, and would use generic loads and stores.
template <class T> INLINE T* in_global_memory(T* pointer) {
  ASSUME(__isGlobal(pointer));
  return pointer;
}
#endif

// The last job that starts at or before `block`. Unused rows start after every block.
template <int CAPACITY> INLINE int find_job(const u32 (&first_block)[CAPACITY], u32 block) {
  static_assert((CAPACITY & (CAPACITY - 1)) == 0, "a table's capacity is a power of two");
  int job = 0;
#pragma unroll
  for (int step = CAPACITY / 2; step > 0; step /= 2) job += first_block[job + step] <= block ? step : 0;
  return job;
}
