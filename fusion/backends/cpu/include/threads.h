// How threads share a kernel's blocks, and how one of them reports a failed check.
#pragma once
#include <hardware.cuh>

// The blocks of one launch, cut into `chunks` ranges, and the first check that failed. backend.py fills it in.
struct WorkQueue {
  i64 blocks_along_x, blocks, chunks, taken, bad_index, bad_extent;
  const char* failure;
};

// Runs chunks of blocks until none is left. No result depends on which thread takes which.
template <class Block> INLINE void for_each_block(WorkQueue& queue, Block run) {
  const i64 width = queue.blocks_along_x;
  for (i64 chunk; (chunk = __atomic_fetch_add(&queue.taken, 1, __ATOMIC_RELAXED)) < queue.chunks;) {
    const i64 start = queue.blocks * chunk / queue.chunks, end = queue.blocks * (chunk + 1) / queue.chunks;
    for (i64 block = start, x = start % width, y = start / width; block < end; ++block) {
      run(x, y);
      if (++x == width) x = 0, ++y;
    }
  }
}

extern "C" __attribute__((returns_twice)) int _setjmp(void*);
extern "C" __attribute__((noreturn)) void _longjmp(void*, int);

// Where a thread jumps to when a check fails.
struct Escape {
  alignas(16) i64 registers[64];
  WorkQueue* queue;
};
static thread_local Escape* escape;

// Like for_each_block, for a kernel that checks data. A thread that meets a bad value stops before it is used.
template <class Block> void for_each_block_checked(WorkQueue& queue, Block run) {
  Escape here = {{}, &queue};
  escape = &here;
  if (_setjmp(here.registers) == 0) for_each_block(queue, run);
}

[[noreturn]] static __attribute__((cold, unused)) void index_out_of_range(i64 index, i64 extent) {
  WorkQueue& queue = *escape->queue;
  if (__sync_bool_compare_and_swap(&queue.bad_extent, -1, extent)) queue.bad_index = index;
  _longjmp(escape->registers, 1);
}

[[noreturn]] static __attribute__((cold, unused)) void assertion_failed(const char* message) {
  __atomic_store_n(&escape->queue->failure, message, __ATOMIC_RELAXED);
  _longjmp(escape->registers, 1);
}
