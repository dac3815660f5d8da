// Vector clocks. An actor is a thread, or a queue of work that threads start and later wait for.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "types.cuh"

namespace emulator {

// An event in the life of an actor, whose time counts from 1. Time 0 comes before everything.
struct Stamp { u32 actor = 0, time = 0; };

// For each actor, the latest time that is known to be past. Threads that know the same share one copy.
class Clock {
 public:
  bool knows(Stamp stamp) const { return stamp.time <= (stamp.actor < times_->size() ? (*times_)[stamp.actor] : 0); }

  void acquire(const Clock& other) {
    // The lanes of a warp run one after another, and all ask for the same merge.
    static Shared left, right, merged;
    if (times_ == other.times_) return;
    if (times_ != left || other.times_ != right) {
      left = times_, right = other.times_;
      Times times = *right;
      merge(times, *left);
      merged = times == *right ? right : std::make_shared<Times>(std::move(times));
    }
    times_ = merged;
  }

 private:
  friend class Releases;
  using Times = std::vector<u32>;
  using Shared = std::shared_ptr<const Times>;

  static void merge(Times& times, const Times& other) {
    if (times.size() < other.size()) times.resize(other.size());
    for (size_t actor = 0; actor < other.size(); ++actor) times[actor] = std::max(times[actor], other[actor]);
  }

  static inline const Shared NOTHING = std::make_shared<Times>();
  Shared times_ = NOTHING;
};

// All that has been released to one barrier.
class Releases {
 public:
  void add(Stamp stamp) {
    if (times_.size() <= stamp.actor) times_.resize(stamp.actor + 1);
    times_[stamp.actor] = std::max(times_[stamp.actor], stamp.time);
  }

  void add(const Clock& clock) {
    if (clock.times_ != latest_.times_) Clock::merge(times_, *clock.times_);
    latest_ = clock;
  }

  Clock clock() const {
    Clock clock;
    clock.times_ = std::make_shared<Clock::Times>(times_);
    return clock;
  }

 private:
  Clock::Times times_;
  Clock latest_;
};

inline Clock clock_at(Stamp stamp) {
  Releases releases;
  releases.add(stamp);
  return releases.clock();
}

}  // namespace emulator
