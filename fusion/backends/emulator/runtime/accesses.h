// Checks on memory accesses. Races are judged by which barriers lie between two accesses, not by the order they ran in.
#pragma once
#include <algorithm>

#include "cluster.h"

namespace emulator {

inline bool is_aligned(u64 address, int bytes) { return (address & (std::min(bytes, 16) - 1)) == 0; }

inline void* global_address(const Argument& tensor, int element_bytes, i64 offset, int count) {
  // The test against the span in bytes comes first so that the product cannot overflow.
  if (offset < 0 || offset > tensor.span_bytes || (offset + count) * element_bytes > tensor.span_bytes)
    trap("out-of-bounds access to %s at offset %lld (%d wide): it spans %lld elements", tensor.name, offset, count,
         tensor.span_bytes / element_bytes);
  const u64 address = tensor.bits + offset * element_bytes;
  if (!is_aligned(address, count * element_bytes))
    trap("misaligned %d-byte access to %s at offset %lld", count * element_bytes, tensor.name, offset);
  return reinterpret_cast<void*>(address);
}

// Where an access starts in a block's shared memory.
inline int locate(const SharedArray& array, i64 offset, int count) {
  if (array.byte_offset < 0 || array.byte_offset + i64(array.count) * array.element_bytes > launch.shared_bytes)
    trap("out-of-bounds shared array: %d elements at byte %d do not fit the launch's %d bytes", array.count,
         array.byte_offset, launch.shared_bytes);
  if (offset < 0 || offset > array.count - count)
    trap("out-of-bounds access to the shared array at byte %d, at offset %lld (%d wide): it has %d elements",
         array.byte_offset, offset, count, array.count);
  const int start = array.byte_offset + int(offset) * array.element_bytes;
  if (!is_aligned(start, count * array.element_bytes))
    trap("misaligned %d-byte access to the shared array at byte %d, at offset %lld", count * array.element_bytes,
         array.byte_offset, offset);
  return start;
}

inline bool happens_before_now(const Touch& touch) {
  if (!touch.thread || touch.thread == current) return true;
  if (touch.thread->block == current->block && touch.barriers < current->block->barriers) return true;
  return touch.arrivals < std::min(touch.thread->released, current->cluster_waits);
}

inline void* touch_shared(Block& owner, const SharedArray& array, i64 offset, int count, Access access) {
  const int start = locate(array, offset, count), end = start + count * array.element_bytes;
  const Touch now = {current, current->block->barriers, current->arrivals};
  const auto check_order = [&](const Touch& earlier, const char* verb) {
    if (!happens_before_now(earlier))
      trap("race on the shared array at byte %d: this thread %s offset %lld, which %s %s with no barrier between",
           array.byte_offset, access == Access::read ? "reads" : "writes", offset, name_of(*earlier.thread).text, verb);
  };
  for (int byte = start; byte < end; ++byte) {
    History& history = owner.history[byte];
    check_order(history.write, "wrote");
    if (access == Access::write) {
      check_order(history.read, "read");
      check_order(history.other_read, "read");
      history = {now, {}, {}};
    } else {
      if (!history.write.thread)
        trap("read of the shared array at byte %d, at offset %lld, which was never written", array.byte_offset, offset);
      if (history.read.thread != current) history.other_read = history.read;
      history.read = now;
    }
  }
  return &owner.memory[start];
}

inline void* shared_address(const SharedArray& array, i64 offset, int count, Access access) {
  return touch_shared(*current->block, array, offset, count, access);
}

inline void* remote_address(const SharedArray& array, i64 offset, int block_rank) {
  if (block_rank < 0 || block_rank >= launch.cluster_blocks)
    trap("remote store to block rank %d in a cluster of %d", block_rank, launch.cluster_blocks);
  Block& owner = cluster.blocks[block_rank];
  if (&owner != current->block) {
    if (current->cluster_waits == 0)
      trap("remote store to block rank %d, which may not have started: no cluster barrier has been passed", block_rank);
    if (owner.running == 0) trap("remote store to block rank %d, which has exited", block_rank);
    owner.cluster_waits_needed = std::max(owner.cluster_waits_needed, current->arrivals + 1);
  }
  return touch_shared(owner, array, offset, 1, Access::write);
}

}  // namespace emulator
