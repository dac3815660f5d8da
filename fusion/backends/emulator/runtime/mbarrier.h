// mbarriers. Each is an actor of the vector clocks, whose time counts its completed phases.
#pragma once
#include <map>

#include "accesses.h"
#include "hopper_machine.h"

namespace emulator {

constexpr int MAX_BARRIER_COUNT = (1 << 20) - 1;
constexpr u32 NEVER = ~0u;

struct Mbarrier {
  int byte, arrivals;
  int missing_arrivals, missing_bytes;
  Stamp phase_end;

  Stamp initialised;
  u32 published_by = NEVER;  // The cluster barrier that publishes it, even if arrivals there are relaxed.

  Releases releases;
  Clock released;
  std::vector<Thread*> waiting;

  int phase() const { return phase_end.time - 1; }
};

static std::map<std::pair<const Block*, int>, Mbarrier> mbarriers;

inline void mbarrier_init(const Place& place, int arrivals) {
  if (arrivals < 1 || arrivals > MAX_BARRIER_COUNT) trap("a barrier cannot count %d arrivals", arrivals);
  Block& block = *current->block;
  const int byte = locate(place.array, place.offset, 1);
  if (mbarriers.count({&block, byte})) trap("the barrier at byte %d is initialised twice", byte);
  touch_shared(block, place.array, place.offset, 1, Access::write);
  block.lines[byte / LINE_BYTES].barriers |= 1 << byte % LINE_BYTES / 8;
  mbarriers[{&block, byte}] = {byte, arrivals, arrivals, 0, {cluster.actors++, 1}, current->now};
}

inline void fence_mbarrier_init() {
  for (auto& [key, barrier] : mbarriers)
    if (barrier.initialised.actor == current->now.actor && barrier.published_by == NEVER) {
      barrier.initialised = current->now;
      barrier.published_by = current->arrivals + 1;
    }
}

inline Mbarrier& find_barrier(const Block& block, const Place& place, int line) {
  const int byte = locate(place.array, place.offset, 1);
  const auto found = mbarriers.find({&block, byte});
  if (found == mbarriers.end()) trap("line %d uses the barrier at byte %d, which is not initialised", line, byte);
  Mbarrier& barrier = found->second;
  if (barrier.initialised.actor == current->now.actor) return barrier;
  if (barrier.published_by == NEVER) trap("line %d uses the barrier at byte %d before fence_mbarrier_init", line, byte);
  if (!current->knows(barrier.initialised) && current->cluster_waits < barrier.published_by)
    trap("line %d uses the barrier at byte %d with no block or cluster barrier since it was published", line, byte);
  return barrier;
}

inline void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.releases.add(barrier.phase_end);
  barrier.released = barrier.releases.clock();
  ++barrier.phase_end.time;
  barrier.missing_arrivals = barrier.arrivals;
  for (Thread* thread : barrier.waiting) wake(*thread);
  barrier.waiting.clear();
}

inline void mbarrier_arrive(const Place& place, int block_rank, int bytes, int line) {
  Block& owner = block_rank == OWN_BLOCK ? *current->block : reach_block(block_rank, "remote arrival");
  Mbarrier& barrier = find_barrier(owner, place, line);
  if (bytes < 0 || bytes > MAX_BARRIER_COUNT) trap("the arrival at line %d cannot announce %d bytes", line, bytes);
  if (barrier.missing_arrivals == 0)
    trap("the arrival at line %d is one too many for phase %d of the barrier at byte %d, which has had its %d and lacks "
         "%d bytes", line, barrier.phase(), barrier.byte, barrier.arrivals, barrier.missing_bytes);
  if (&owner != current->block)
    must_outlive(owner, {"remote arrival", "mbarrier_wait or cluster barrier", current, line, current->now});
  current->release(barrier.releases);
  --barrier.missing_arrivals;
  barrier.missing_bytes += bytes;
  end_phase_if_complete(barrier);
}

inline void mbarrier_wait(const Place& place, int parity, int line) {
  if (parity != 0 && parity != 1) trap("the mbarrier_wait at line %d has the parity %d", line, parity);
  Mbarrier& barrier = find_barrier(*current->block, place, line);
  // As on a GPU, a thread that sleeps through two phases goes on waiting.
  while (barrier.phase() % 2 == parity) {
    barrier.waiting.push_back(current);
    suspend(State::at_mbarrier, {"mbarrier_wait", line});
  }
  current->past.acquire(barrier.released);
}

inline const Mbarrier* barrier_awaited_by(const Thread& thread) {
  for (const auto& [key, barrier] : mbarriers)
    if (std::count(barrier.waiting.begin(), barrier.waiting.end(), &thread)) return &barrier;
  return nullptr;
}

}  // namespace emulator
