// The diagnosis when no thread can run, and some have not finished.
#pragma once
#include <cstring>

#include "cluster.h"
#include "mbarrier.h"
#include "named_barriers.h"

namespace emulator {

inline bool holds_up(const Thread& other, const Thread& waiting) {
  if (waiting.state == State::at_cluster_wait) return other.arrivals < waiting.arrivals;
  const Group& group = *waiting.wait.group;
  return &other >= group.first && &other < group.first + group.size && other.wait.group != &group;
}

__attribute__((format(printf, 1, 2))) inline void extend_fault(const char* format, ...) {
  const size_t length = strlen(fault);
  va_list values;
  va_start(values, format);
  vsnprintf(fault + length, sizeof fault - length, format, values);
  va_end(values);
}

// Any thread could be the one that an mbarrier or a named barrier lacks, so this lists every wait, once for neighbours that
// wait alike.
inline void list_waits() {
  const Thread* previous = nullptr;
  for (const Thread& thread : cluster.threads) {
    if (thread.state == State::exited) continue;
    const Mbarrier* barrier = barrier_awaited_by(thread);
    const int id = named_barrier_awaited_by(thread);
    if (previous && previous->block == thread.block && previous->wait.line == thread.wait.line &&
        barrier_awaited_by(*previous) == barrier && named_barrier_awaited_by(*previous) == id)
      continue;
    previous = &thread;
    extend_fault("\n  %s waits at the %s at line %d", name_of(thread).text, thread.wait.name, thread.wait.line);
    if (barrier)
      extend_fault(": phase %d of the barrier at byte %d lacks %d of %d arrivals, and %d bytes", barrier->phase(),
                   barrier->byte, barrier->missing_arrivals, barrier->arrivals, barrier->missing_bytes);
    if (id) {
      const NamedBarrier& named = named_barriers[{thread.block, id}];
      extend_fault(": named barrier %d lacks %d of %d threads", id, named.threads - int(named.arrivals->size()), named.threads);
    }
  }
}

inline void record_deadlock(const Thread& waiting) {
  const auto first = cluster.threads.begin(), last = cluster.threads.end();
  const auto counts_arrivals = [](const Thread& each) { return each.state == State::at_mbarrier || each.state == State::at_named_barrier; };
  if (std::any_of(first, last, counts_arrivals)) {
    record_fault(waiting, "deadlock:");
    return list_waits();
  }
  const Thread& other = *std::find_if(first, last, [&](const Thread& thread) { return holds_up(thread, waiting); });
  record_fault(waiting, "");
  if (other.state == State::exited)
    extend_fault("divergent %s: this thread waits at line %d, but %s has exited", waiting.wait.name, waiting.wait.line,
                 name_of(other).text);
  else
    extend_fault("deadlock: this thread waits at the %s at line %d, and %s at the %s at line %d", waiting.wait.name,
                 waiting.wait.line, name_of(other).text, other.wait.name, other.wait.line);
}

}  // namespace emulator
