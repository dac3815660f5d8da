// The state of the one cluster that is running, and the scheduler that takes its threads in turn.
#pragma once
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "fiber.h"
#include "machine.h"

namespace emulator {

constexpr int WARP_SIZE = 32;

// kernel.py fills this, and has checked it against the device's limits.
struct Launch {
  Entry entry;
  const Argument* arguments;
  Dim3 grid, block;
  int cluster_blocks, shared_bytes;
};

struct Thread;

// When a thread touched a byte of shared memory, counted in the synchronisations it had been through.
struct Touch {
  const Thread* thread = nullptr;
  u32 barriers = 0, arrivals = 0;
};

// Two distinct readers are enough: whoever writes next differs from at least one.
struct History { Touch write, read, other_read; };

// Threads that wait for each other: a warp at a shuffle, or a block at a barrier.
struct Group {
  Thread* first;
  int size, arrived = 0, line = 0;
};

struct Block {
  Dim3 index;
  Group threads;
  int running;
  u32 barriers = 0;
  u32 cluster_waits = 0;         // The most that any of its threads has passed.
  u32 cluster_waits_needed = 0;  // Until then, a store from another block may be on its way.
  std::vector<u8> memory;
  std::vector<History> history;
};

enum class State { running, at_shuffle, at_barrier, at_cluster_wait, exited };

struct Thread {
  Dim3 index;
  Block* block;
  Group* warp;
  State state = State::running;
  int line = 0;  // Where it waits.
  char* stack = nullptr;
  Context context;

  int source_lane = 0;
  u64 sent = 0, received = 0;

  u32 arrivals = 0, cluster_waits = 0;
  u32 last_release = 0, released = 0;  // Its latest arrival that was not relaxed, and the latest such that all joined.
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Group> warps;
  std::vector<Thread> threads;
  std::deque<Thread*> ready;
  size_t arrived = 0;
  u32 phases = 0;  // Cluster barriers that every thread has arrived at.
};

// kernel.py lets one launch run at a time.
static Launch launch;
static Machine machine;
static Cluster cluster;
static Thread* current;
static Context scheduler;
static StackPool stacks;
static char fault[1024];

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

inline void suspend(State state, int line) {
  current->state = state;
  current->line = line;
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
