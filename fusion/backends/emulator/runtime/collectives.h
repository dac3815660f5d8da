// Shuffles, barriers and cluster barriers, and the diagnosis when threads fail to meet at one.
#pragma once
#include <algorithm>

#include "cluster.h"

namespace emulator {

inline const char* collective_name(State state) {
  return state == State::at_shuffle ? "shuffle" : state == State::at_barrier ? "barrier" : "cluster barrier";
}

// Waits for the whole group. Returns true in the thread that came last, before any other runs again.
inline bool meet(Group& group, State state, int line) {
  if (group.arrived > 0 && group.line != line)
    trap("divergent %s: this thread is at line %d, and others at line %d", collective_name(state), line, group.line);
  group.line = line;
  if (++group.arrived < group.size) {
    suspend(state, line);
    return false;
  }
  group.arrived = 0;
  for (Thread* thread = group.first; thread < group.first + group.size; ++thread)
    if (thread != current) wake(*thread);
  return true;
}

inline u64 shuffle(u64 bits, int lane, bool is_xor_mask, int line) {
  Thread& self = *current;
  Group& warp = *self.warp;
  self.sent = bits;
  self.source_lane = (is_xor_mask ? int(&self - warp.first) ^ lane : lane) & (WARP_SIZE - 1);
  if (self.source_lane >= warp.size)
    trap("the shuffle at line %d reads lane %d of a warp of %d threads", line, self.source_lane, warp.size);
  if (meet(warp, State::at_shuffle, line))
    for (int i = 0; i < warp.size; ++i) warp.first[i].received = warp.first[warp.first[i].source_lane].sent;
  return self.received;
}

inline void barrier(int line) {
  Block& block = *current->block;
  if (meet(block.threads, State::at_barrier, line)) ++block.barriers;
}

inline void cluster_arrive(bool releases, int line) {
  if (current->arrivals > current->cluster_waits)
    trap("a second cluster arrival, at line %d, with no wait between", line);
  ++current->arrivals;
  if (releases) current->last_release = current->arrivals;
  if (++cluster.arrived < cluster.threads.size()) return;
  cluster.arrived = 0;
  ++cluster.phases;
  for (Thread& thread : cluster.threads) {
    thread.released = thread.last_release;
    if (thread.state == State::at_cluster_wait) wake(thread);
  }
}

inline void cluster_wait(int line) {
  Thread& self = *current;
  if (self.arrivals == self.cluster_waits) trap("deadlock: the cluster wait at line %d follows no arrival", line);
  if (cluster.phases < self.arrivals) suspend(State::at_cluster_wait, line);
  self.block->cluster_waits = std::max(self.block->cluster_waits, ++self.cluster_waits);
}

inline bool holds_up(const Thread& other, const Thread& waiting) {
  if (waiting.state == State::at_cluster_wait) return other.arrivals < waiting.arrivals;
  const bool in_group = waiting.state == State::at_shuffle ? other.warp == waiting.warp : other.block == waiting.block;
  return in_group && other.state != waiting.state;
}

// For when no thread can run, and this one has not finished.
inline void record_stall(const Thread& waiting) {
  const Thread& other = *std::find_if(cluster.threads.begin(), cluster.threads.end(),
                                      [&](const Thread& thread) { return holds_up(thread, waiting); });
  char what[512];
  if (other.state == State::exited)
    snprintf(what, sizeof what, "divergent %s: this thread waits at line %d, but %s has exited",
             collective_name(waiting.state), waiting.line, name_of(other).text);
  else
    snprintf(what, sizeof what, "deadlock: this thread waits at the %s at line %d, and %s at the %s at line %d",
             collective_name(waiting.state), waiting.line, name_of(other).text, collective_name(other.state),
             other.line);
  record_fault(waiting, what);
}

}  // namespace emulator
