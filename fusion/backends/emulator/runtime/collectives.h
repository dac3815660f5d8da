// Shuffles, votes and the barriers of warps, blocks and clusters.
#pragma once
#include <cstring>

#include "cluster.h"

namespace emulator {

// Waits for the whole group. Returns true in the thread that came last, before any other runs again.
inline bool meet(Group& group, const char* name, int line, const void* offer = nullptr) {
  if (group.arrived == 0) group.earliest = current;
  else if (const Wait& others = group.earliest->wait; others.line != line || strcmp(others.name, name))
    trap("divergent %s: this thread is at line %d, and others at the %s at line %d", name, line, others.name, others.line);
  current->offer = offer;
  if (++group.arrived < group.size) {
    suspend(State::in_group, {name, line, &group});
    return false;
  }
  group.arrived = 0;
  for (Thread* thread = group.first; thread < group.first + group.size; ++thread)
    if (thread != current) wake(*thread);
  return true;
}

inline bool meet_warpgroup(const char* name, int line, const void* offer = nullptr) {
  Group& warpgroup = *current->warpgroup;
  if (warpgroup.size < WARPGROUP_SIZE) trap("the %s at line %d is in a warpgroup of %d threads", name, line, warpgroup.size);
  return meet(warpgroup, name, line, offer);
}

// What a member of the group passed to `meet` as its `offer`.
template <class Offer> Offer& offer_of(const Group& group, int member) {
  return *static_cast<Offer*>(const_cast<void*>(group.first[member].offer));
}

// Like `meet`, but it also orders the memory accesses before it with those after it.
inline void synchronize(Group& group, const char* name, int line) {
  current->release(group.releases);
  if (meet(group, name, line)) group.released = group.releases.clock();
  current->past.acquire(group.released);
}

inline void barrier(int line) { synchronize(current->block->threads, "barrier", line); }
inline void sync_warp(int line) { synchronize(*current->warp, "sync_warp", line); }

inline bool elect_one(int line) {
  meet(*current->warp, "election", line);
  return current == current->warp->first;
}

inline u32 ballot(bool holds, int line) {
  Group& warp = *current->warp;
  if (warp.size < WARP_SIZE) trap("the ballot at line %d is in a warp of %d threads", line, warp.size);
  u32 mask = holds;
  if (meet(warp, "ballot", line, &mask)) {
    u32 all = 0;
    for (int lane = 0; lane < WARP_SIZE; ++lane) all |= offer_of<u32>(warp, lane) << lane;
    for (int lane = 0; lane < WARP_SIZE; ++lane) offer_of<u32>(warp, lane) = all;
  }
  return mask;
}

inline u64 shuffle(u64 bits, int lane, bool is_xor_mask, int line) {
  struct Lane { u64 sent; int source; u64 received; };
  Group& warp = *current->warp;
  Lane self = {bits, (is_xor_mask ? int(current - warp.first) ^ lane : lane) & (WARP_SIZE - 1)};
  if (self.source >= warp.size)
    trap("the shuffle at line %d reads lane %d of a warp of %d threads", line, self.source, warp.size);
  if (meet(warp, "shuffle", line, &self))
    for (int i = 0; i < warp.size; ++i) {
      Lane& each = offer_of<Lane>(warp, i);
      each.received = offer_of<Lane>(warp, each.source).sent;
    }
  return self.received;
}

inline void cluster_arrive(bool releases, int line) {
  if (current->arrivals > current->cluster_waits)
    trap("a second cluster arrival, at line %d, with no wait between", line);
  ++current->arrivals;
  if (releases) current->release(cluster.releases);
  if (++cluster.arrived < cluster.threads.size()) return;
  cluster.arrived = 0;
  ++cluster.phases;
  cluster.released = cluster.releases.clock();
  for (Thread& thread : cluster.threads)
    if (thread.state == State::at_cluster_wait) wake(thread);
}

inline void cluster_wait(int line) {
  Thread& self = *current;
  if (self.arrivals == self.cluster_waits) trap("deadlock: the cluster wait at line %d follows no arrival", line);
  if (cluster.phases < self.arrivals) suspend(State::at_cluster_wait, {"cluster barrier", line});
  ++self.cluster_waits;
  self.past.acquire(cluster.released);
}

}  // namespace emulator
