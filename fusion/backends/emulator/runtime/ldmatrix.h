// stmatrix and ldmatrix. A row counts as accessed by the lane that gives its address.
#pragma once
#include <cstring>
#include <utility>

#include "accesses.h"
#include "collectives.h"

namespace emulator {

inline void move_matrices(const Place& row, u32* words, bool transposed, Access access, int line) {
  struct Lane { u8 *row, *words; };
  const char* const name = access == Access::write ? "stmatrix" : "ldmatrix";
  Group& warp = *current->warp;
  if (warp.size < WARP_SIZE) trap("%s in a warp of %d threads", name, warp.size);
  Lane self = {static_cast<u8*>(shared_address(row.array, row.offset, CHUNK_BYTES / row.array.element_bytes, access)),
               reinterpret_cast<u8*>(words)};
  if (!meet(warp, name, line, &self)) return;
  for (int lane = 0; lane < WARP_SIZE; ++lane)
    for (int element = 0; element < 8; ++element) {
      int line_of_matrix = lane / 4, in_line = lane % 4 * 2 + element % 2;
      if (transposed) std::swap(line_of_matrix, in_line);
      u8* const in_memory = offer_of<Lane>(warp, element / 2 * 8 + line_of_matrix).row + 2 * in_line;
      u8* const in_register = offer_of<Lane>(warp, lane).words + 2 * element;
      if (access == Access::write) memcpy(in_memory, in_register, 2);
      else memcpy(in_register, in_memory, 2);
    }
}

}  // namespace emulator
