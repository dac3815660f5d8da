// Checks on memory accesses. Races are judged by what synchronises two accesses, not by the order they ran in.
#pragma once
#include <algorithm>

#include "cluster.h"

namespace emulator {

inline bool is_aligned(u64 address, int bytes) { return (address & (std::min(bytes, 16) - 1)) == 0; }

inline void check_earlier_kernels(const char* tensor, bool is_steady) {
  if (launch.starts_early && !is_steady && !current->knows(cluster.earlier_kernels))
    trap("access to %s before griddepcontrol_wait, in a kernel that may start early", tensor);
}

inline void griddepcontrol_wait() { current->past.acquire(cluster.after_earlier_kernels); }

inline void* global_address(const Argument& tensor, int element_bytes, i64 offset, int count) {
  check_earlier_kernels(tensor.name, tensor.is_steady);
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

[[noreturn]] inline void report_overlap(const Operation& earlier, const char* access, int byte) {
  trap("race on shared byte %d: %s may overlap the %s at line %d by %s, as no %s orders them", byte, access,
       earlier.name, earlier.line, name_of(*earlier.issuer).text, earlier.remedy);
}

// Returns whether a bulk access has written the bytes.
inline bool check_bulk_accesses(const Line& line, int start, int bytes, Access access) {
  bool written = false;
  for (const BulkAccess& earlier : line.bulk)
    if (earlier.chunks & chunks_of(start, bytes) && (earlier.writes || access == Access::write)) {
      if (!current->knows(earlier.operation.end))
        report_overlap(earlier.operation, access == Access::read ? "this read" : "this write", start);
      written |= earlier.writes;
    }
  return written;
}

inline void* touch_shared(Block& owner, const SharedArray& array, i64 offset, int count, Access access) {
  const int start = locate(array, offset, count), end = start + count * array.element_bytes;
  const auto check_order = [&](Stamp earlier, const char* verb) {
    if (!current->knows(earlier))
      trap("race on the shared array at byte %d: this thread %s offset %lld, which %s %s with no barrier between",
           array.byte_offset, access == Access::read ? "reads" : "writes", offset,
           name_of(cluster.threads[earlier.actor]).text, verb);
  };
  // An aligned access is part of one chunk, or whole chunks.
  const int step = std::min(end - start, CHUNK_BYTES);
  for (int piece = start; piece < end; piece += step) {
    Line& line = owner.lines[piece / LINE_BYTES];
    const bool loaded = check_bulk_accesses(line, piece, step, access);
    line.bytes.resize(LINE_BYTES);
    for (int byte = piece % LINE_BYTES; byte < piece % LINE_BYTES + step; ++byte) {
      if (line.barriers >> byte / 8 & 1)
        trap("the shared array at byte %d overlays a barrier at offset %lld", array.byte_offset, offset);
      History& history = line.bytes[byte];
      check_order(history.write, "wrote");
      if (access == Access::write) {
        check_order(history.read, "read");
        check_order(history.other_read, "read");
        history = {current->now, {}, {}};
      } else {
        if (!history.write.time && !loaded)
          trap("read of the shared array at byte %d, at offset %lld, which was never written", array.byte_offset, offset);
        if (history.read.actor != current->now.actor) history.other_read = history.read;
        history.read = current->now;
      }
    }
  }
  return &owner.memory[start];
}

inline void* shared_address(const SharedArray& array, i64 offset, int count, Access access) {
  return touch_shared(*current->block, array, offset, count, access);
}

// A block's shared memory exists only while the block runs.

inline Block& reach_block(int rank, const char* access) {
  if (rank < 0 || rank >= launch.cluster_blocks)
    trap("%s to block rank %d in a cluster of %d", access, rank, launch.cluster_blocks);
  Block& block = cluster.blocks[rank];
  if (&block != current->block && current->cluster_waits == 0)
    trap("%s to block rank %d, which may not have started: no cluster barrier has been passed", access, rank);
  if (block.running == 0) trap("%s to block rank %d, which has exited", access, rank);
  return block;
}

inline void must_outlive(Block& block, const Operation& operation) {
  if (block.users.size() <= operation.end.actor) block.users.resize(operation.end.actor + 1);
  block.users[operation.end.actor] = operation;
}

inline void check_exit(const Block& block) {
  const Thread* const threads = block.threads.first;
  for (const Operation& user : block.users)
    if (std::none_of(threads, threads + block.threads.size, [&](const Thread& each) { return each.knows(user.end); }))
      trap("this block has exited with no %s since the %s at line %d by %s", user.remedy, user.name, user.line,
           name_of(*user.issuer).text);
}

inline void* remote_address(const SharedArray& array, i64 offset, int count, int block_rank, int line) {
  Block& owner = reach_block(block_rank, "remote store");
  must_outlive(owner, {"remote store", "cluster barrier", current, line, current->now});
  return touch_shared(owner, array, offset, count, Access::write);
}

}  // namespace emulator
