// setmaxnreg, for a block that has a multiprocessor's registers to itself.
#pragma once
#include <map>

#include "collectives.h"

namespace emulator {

static std::map<const Group*, int> register_counts;

inline int initial_registers(const Block& block) { return std::min(65536 / block.threads.size / 8 * 8, 256); }

inline void set_registers(int count, bool grows, int line) {
  const char* const name = grows ? "setmaxnreg_inc" : "setmaxnreg_dec";
  if (!meet_warpgroup(name, line)) return;
  const auto [entry, is_first] = register_counts.try_emplace(current->warpgroup, count);
  if (!is_first && (grows ? count < entry->second : count > entry->second))
    trap("the %s at line %d goes from %d registers to %d", name, line, entry->second, count);
  entry->second = count;
}

// On a GPU, a warpgroup would wait for ever for registers that no other gives up.
inline void check_register_pool(const Block& block) {
  int excess = 0;
  for (const Group& warpgroup : block.warpgroups)
    if (register_counts.count(&warpgroup)) excess += register_counts[&warpgroup] - initial_registers(block);
  if (excess > 0)
    trap("deadlock: warpgroups that start with %d registers take %d more than they give up", initial_registers(block), excess);
}

}  // namespace emulator
