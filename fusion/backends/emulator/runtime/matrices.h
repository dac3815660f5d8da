// stmatrix and ldmatrix. A row counts as accessed by the lane that names it.
#pragma once
#include "accesses.h"
#include "collectives.h"
#include "hopper_machine.h"

namespace emulator {

inline void move_matrices(const Place& row, u32* words, Access access, int line) {
  struct Lane { u32 *row, *words; };
  const char* const name = access == Access::write ? "store_matrices" : "load_matrices";
  Group& warp = *current->warp;
  if (warp.size < WARP_SIZE) trap("%s in a warp of %d threads", name, warp.size);
  Lane self = {static_cast<u32*>(shared_address(row.array, row.offset, CHUNK_BYTES / row.array.element_bytes, access)), words};
  if (!meet(warp, name, line, &self)) return;
  for (int lane = 0; lane < WARP_SIZE; ++lane)
    for (int matrix = 0; matrix < 4; ++matrix) {
      u32& in_memory = offer_of<Lane>(warp, 8 * matrix + lane / 4).row[lane % 4];
      u32& in_register = offer_of<Lane>(warp, lane).words[matrix];
      if (access == Access::write) in_memory = in_register;
      else in_register = in_memory;
    }
}

}  // namespace emulator
