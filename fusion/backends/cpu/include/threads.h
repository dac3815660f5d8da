// How the threads of a team share a kernel's blocks, and how one of them reports a failed check.
#pragma once
#include <hardware.cuh>

// backend.py fills this.
struct Team {
  i64 blocks_along_x, blocks, shares, taken, bad_index, bad_extent;
  const char* failure;
};

// Each share is a stretch of blocks. Which thread takes which decides no result.
template <class Block> INLINE void for_each_block(Team& team, Block run) {
  const i64 width = team.blocks_along_x;
  for (i64 share; (share = __atomic_fetch_add(&team.taken, 1, __ATOMIC_RELAXED)) < team.shares;) {
    const i64 start = team.blocks * share / team.shares, end = team.blocks * (share + 1) / team.shares;
    for (i64 block = start, x = start % width, y = start / width; block < end; ++block) {
      run(x, y);
      if (++x == width) x = 0, ++y;
    }
  }
}

extern "C" __attribute__((returns_twice)) int _setjmp(void*);
extern "C" __attribute__((noreturn)) void _longjmp(void*, int);

struct Escape {
  alignas(16) i64 registers[64];
  Team* team;
};
static thread_local Escape* escape;

// For a kernel that checks data. A thread that meets a bad value stops before it is used.
template <class Block> void for_each_block_checked(Team& team, Block run) {
  Escape here = {{}, &team};
  escape = &here;
  if (_setjmp(here.registers) == 0) for_each_block(team, run);
}

[[noreturn]] static __attribute__((cold, unused)) void index_out_of_range(i64 index, i64 extent) {
  Team& team = *escape->team;
  if (__sync_bool_compare_and_swap(&team.bad_extent, -1, extent)) team.bad_index = index;
  _longjmp(escape->registers, 1);
}

[[noreturn]] static __attribute__((cold, unused)) void assertion_failed(const char* message) {
  __atomic_store_n(&escape->team->failure, message, __ATOMIC_RELAXED);
  _longjmp(escape->registers, 1);
}
