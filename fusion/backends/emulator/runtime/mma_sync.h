// mma.sync with 16 rows and 8 columns. The prelude's ampere.cuh describes the fragments.
// FP8 operands accumulate in full FP32, where a GPU keeps fewer bits.
#pragma once
#include "collectives.h"
#include "operand_types.h"

namespace emulator {

inline void mma_sync(u32* d, const u32* a, const u32* b, OperandType a_type, OperandType b_type, int line) {
  struct Lane { u32* d; const u8 *a, *b; };
  Group& warp = *current->warp;
  if (warp.size < WARP_SIZE) trap("mma.sync in a warp of %d threads", warp.size);
  Lane self = {d, reinterpret_cast<const u8*>(a), reinterpret_cast<const u8*>(b)};
  if (!meet(warp, "mma.sync", line, &self)) return;

  const int size = bytes_of(a_type);
  float left[16][32], right[32][8];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Lane& each = offer_of<Lane>(warp, lane);
    const auto k = [&](int half, int byte) { return (half * 16 + lane % 4 * 4 + byte % 4) / size; };
    for (int byte = 0; byte < 16; byte += size) left[lane / 4 + byte / 4 % 2 * 8][k(byte / 8, byte)] = decode(each.a + byte, a_type);
    for (int byte = 0; byte < 8; byte += size) right[k(byte / 4, byte)][lane / 4] = decode(each.b + byte, b_type);
  }
  for (int row = 0; row < 16; ++row) {
    double sums[8] = {};
    for (int k = 0; k < 32 / size; ++k)
      for (int column = 0; column < 8; ++column) sums[column] += double(left[row][k]) * right[k][column];
    for (int column = 0; column < 8; ++column) {
      u32& total = offer_of<Lane>(warp, row % 8 * 4 + column / 2).d[row / 8 * 2 + column % 2];
      total = a_type == OperandType::s8 ? total + i32(sums[column]) : __builtin_bit_cast(u32, float(as_float(total) + sums[column]));
    }
  }
}

}  // namespace emulator
