// mma.sync.m16n8k16, on operands that each lane has widened to floats. ampere.cuh describes the fragments.
#pragma once
#include "collectives.h"

namespace emulator {

inline void mma_sync(float* accumulator, const float* a, const float* b, int line) {
  struct Lane { float* accumulator; const float *a, *b; };
  Group& warp = *current->warp;
  if (warp.size < WARP_SIZE) trap("mma.sync in a warp of %d threads", warp.size);
  Lane self = {accumulator, a, b};
  if (!meet(warp, "mma.sync", line, &self)) return;
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < 8; ++column) {
      float& total = offer_of<Lane>(warp, row % 8 * 4 + column / 2).accumulator[row / 8 * 2 + column % 2];
      double sum = total;
      for (int k = 0; k < 16; ++k)
        sum += double(offer_of<Lane>(warp, row % 8 * 4 + k % 8 / 2).a[k / 8 * 4 + row / 8 * 2 + k % 2]) *
               offer_of<Lane>(warp, column * 4 + k % 8 / 2).b[k / 8 * 2 + k % 2];
      total = float(sum);
    }
}

}  // namespace emulator
