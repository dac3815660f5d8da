// The state of the one cluster that is running, and the scheduler that takes its threads in turn.
#pragma once
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "clocks.h"
#include "fiber.h"
#include "history.h"
#include "machine.h"

namespace emulator {

constexpr int WARP_SIZE = 32, WARPGROUP_SIZE = 128;

// kernel.py fills this, and has checked it against the device's limits.
struct Launch {
  Entry entry;
  const Argument* arguments;
  Dim3 grid, block;
  int cluster_blocks, shared_bytes;
  bool starts_early;  // Programmatic dependent launch.
};

// Threads that wait for each other: a warp, a warpgroup or a block.
struct Group {
  Thread* first;
  int size, arrived = 0;
  const Thread* earliest = nullptr;  // The first thread to have arrived.
  Releases releases;
  Clock released;
};

struct Block {
  Dim3 index;
  Group threads;
  std::vector<Group> warps, warpgroups;
  int running;
  std::vector<u8> memory;
  std::vector<Line> lines;
  std::vector<Operation> users;  // By actor, the latest operation that the block must outlive.
};

enum class State { running, in_group, at_cluster_wait, at_mbarrier, at_named_barrier, exited };

struct Wait {
  const char* name = nullptr;
  int line = 0;
  const Group* group = nullptr;
};

// Up to four words that `cp.async` has not yet written.
struct PendingCopy {
  SharedArray array;
  i64 offset;
  int count;
  u32 group, words[4];
};

struct Thread {
  Dim3 index;
  Block* block;
  Group *warp, *warpgroup;
  Stamp now;
  Clock past;
  std::vector<u32> publications;  // The times at which it called `fence_proxy_async`.
  std::vector<PendingCopy> copies;
  u32 copy_groups = 0;  // The groups of `cp.async` that it has committed.

  State state = State::running;
  Wait wait;
  const void* offer = nullptr;  // What it brings to the collective that it is in.
  u32 arrivals = 0, cluster_waits = 0;

  char* stack = nullptr;
  Context context;

  bool knows(Stamp stamp) const { return stamp.actor == now.actor || past.knows(stamp); }

  void release(Releases& releases) {
    releases.add(past);
    releases.add(now);
    ++now.time;
  }
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Thread> threads;  // They are the first actors.
  u32 actors = 0;
  Stamp earlier_kernels;  // The completion of the kernels before this launch.
  Clock after_earlier_kernels;
  std::deque<Thread*> ready;

  size_t arrived = 0;
  u32 phases = 0;  // Cluster barriers that every thread has arrived at.
  Releases releases;
  Clock released;
};

// kernel.py lets one launch run at a time.
static Launch launch;
static Machine machine;
static Cluster cluster;
static Thread* current;
static Context scheduler;
static StackPool stacks;
static char fault[4096];

// Text that needs no destructor, because a trap abandons its stack.
struct Name { char text[96]; };

inline Name name_of(const Thread& thread) {
  const Dim3 b = thread.block->index, t = thread.index;
  Name name;
  snprintf(name.text, sizeof name.text, "block (%u, %u, %u), thread (%u, %u, %u)", b.x, b.y, b.z, t.x, t.y, t.z);
  return name;
}

inline void record_fault(const Thread& thread, const char* what) {
  snprintf(fault, sizeof fault, "%s: %s", name_of(thread).text, what);
}

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void trap(const char* format, ...) {
  char what[768];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  record_fault(*current, what);
  current->context.switch_to(scheduler);
  abort();  // The scheduler never resumes a launch that has a fault.
}

inline void suspend(State state, Wait wait = {}) {
  current->state = state;
  current->wait = wait;
  current->context.switch_to(scheduler);
}

inline void wake(Thread& thread) {
  thread.state = State::running;
  cluster.ready.push_back(&thread);
}

// Runs a thread until it waits, exits or traps. One that never waits hands its stack straight to the next.
inline void resume(Thread& thread, void (*thread_main)()) {
  if (!thread.stack) {
    thread.stack = stacks.take();
    if (!thread.stack) return record_fault(thread, "the host has no memory for another stack");
    thread.context.prepare(thread.stack, thread_main);
  }
  current = &thread;
  machine.thread_index = thread.index;
  machine.block_index = thread.block->index;
  scheduler.switch_to(thread.context);
  if (thread.state == State::exited) {
    stacks.give_back(thread.stack);
    thread.stack = nullptr;
  }
}

}  // namespace emulator
