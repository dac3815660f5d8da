// Named barriers: `bar.sync` and `bar.arrive` among some of a block's warps. As on a GPU, a warp arrives as a whole.
#pragma once
#include <map>
#include <memory>

#include "collectives.h"

namespace emulator {

constexpr int MAX_NAMED_BARRIER = 15, MAX_WARPS = 32;

struct NamedBarrier {
  // The arrivals of one phase, with a stamp for each lane, warp after warp.
  using Arrivals = std::vector<Stamp>;

  int threads = 0;
  std::shared_ptr<Arrivals> arrivals = std::make_shared<Arrivals>();
  std::shared_ptr<Arrivals> latest_phases[MAX_WARPS];  // For each warp, the latest phase that it arrived in.
  std::vector<Group*> waiting;
  Releases releases;

  bool holds(const Group* warp) const { return std::count(waiting.begin(), waiting.end(), warp); }
};

static std::map<std::pair<const Block*, int>, NamedBarrier> named_barriers;

// Whether the warp has synchronised with every warp of the phase since they arrived, so that the phase must have ended.
inline bool follows(const Group& warp, const NamedBarrier::Arrivals& phase) {
  const auto is_known = [&](Stamp arrival) {
    return std::any_of(warp.first, warp.first + warp.size, [&](const Thread& lane) { return lane.knows(arrival); });
  };
  for (auto lanes = phase.begin(); lanes != phase.end(); lanes += WARP_SIZE)
    if (std::none_of(lanes, lanes + WARP_SIZE, is_known)) return false;
  return true;
}

inline void end_phase(NamedBarrier& barrier) {
  const Clock released = barrier.releases.clock();
  for (Group* warp : barrier.waiting)
    for (Thread* lane = warp->first; lane < warp->first + WARP_SIZE; ++lane) {
      lane->past.acquire(released);
      if (lane->state == State::at_named_barrier) wake(*lane);
    }
  barrier.waiting.clear();
  barrier.releases = {};
  barrier.arrivals = std::make_shared<NamedBarrier::Arrivals>();
}

// Counts the running thread's whole warp as arrived.
inline void add_warp(NamedBarrier& barrier, int id, int threads, bool waits, int line) {
  Group& warp = *current->warp;
  auto& latest = barrier.latest_phases[&warp - current->block->warps.data()];
  if (latest == barrier.arrivals || (latest && !follows(warp, *latest)))
    trap("this warp may arrive twice in one phase of named barrier %d: nothing orders line %d after the end of the last", id, line);
  if (!barrier.arrivals->empty() && threads != barrier.threads)
    trap("named barrier %d counts %d threads at line %d, but %d in other warps", id, threads, line, barrier.threads);
  barrier.threads = threads;
  latest = barrier.arrivals;
  for (Thread* lane = warp.first; lane < warp.first + WARP_SIZE; ++lane) {
    barrier.arrivals->push_back(lane->now);
    lane->release(barrier.releases);
  }
  if (waits) barrier.waiting.push_back(&warp);
  if (int(barrier.arrivals->size()) == threads) end_phase(barrier);
}

inline void named_barrier(int id, int threads, bool waits, int line) {
  const char* const name = waits ? "named_barrier_sync" : "named_barrier_arrive";
  Group& warp = *current->warp;
  if (id < 1 || id > MAX_NAMED_BARRIER) trap("the %s at line %d has the id %d, which is not from 1 to 15", name, line, id);
  if (threads < WARP_SIZE || threads % WARP_SIZE || threads > current->block->threads.size || warp.size < WARP_SIZE)
    trap("the %s at line %d counts %d threads, which are not whole warps of this block", name, line, threads);
  NamedBarrier& barrier = named_barriers[{current->block, id}];
  const std::pair operands = {id, threads};
  if (meet(warp, name, line, &operands)) {
    for (int lane = 0; lane < WARP_SIZE; ++lane)
      if (offer_of<std::pair<int, int>>(warp, lane) != operands)
        trap("the lanes of a warp differ in the operands of the %s at line %d", name, line);
    add_warp(barrier, id, threads, waits, line);
  }
  if (barrier.holds(&warp)) suspend(State::at_named_barrier, {name, line});
}

// The id of the named barrier that a thread waits at, or 0.
inline int named_barrier_awaited_by(const Thread& thread) {
  for (const auto& [key, barrier] : named_barriers)
    if (barrier.holds(thread.warp)) return key.second;
  return 0;
}

}  // namespace emulator
