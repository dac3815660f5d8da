// TMA: loads and stores of boxes between global and shared memory, and bulk reductions.
#pragma once
#include <cstring>
#include <map>

#include "async_proxy.h"
#include "mbarrier.h"

namespace emulator {

static std::map<const Thread*, Queue> store_queues;

inline int row_bytes(const TensorMap& map) { return map.box[0] * map.stride_bytes[0]; }

inline i64 box_bytes(const TensorMap& map) {
  i64 bytes = row_bytes(map);
  for (int dim = 1; dim < map.rank; ++dim) bytes *= map.box[dim];
  return bytes;
}

inline void check_box(const Box& box) {
  const TensorMap& map = box.map;
  if (box.rank != map.rank) trap("a box has %d coordinates, but %s has rank %d", box.rank, map.name, map.rank);
  if (box.corner[0] * map.stride_bytes[0] % CHUNK_BYTES)
    trap("misaligned box of %s: its first coordinate, %d, is no multiple of 16 bytes", map.name, box.corner[0]);
}

// Checks and records an access to whole chunks of shared memory.
inline void touch_bytes(Block& block, int start, int end, const Operation& operation, Access access) {
  for (int line = start / LINE_BYTES * LINE_BYTES; line < end; line += LINE_BYTES) {
    const int first = std::max(line, start);
    const BulkAccess part = {operation, chunks_of(first, std::min(end, line + LINE_BYTES) - first), access == Access::write};
    check_bulk(block, line, part, *current);
    record_bulk(block, line, part);
  }
  must_outlive(block, operation);
}

// Checks and records the access, and returns where it starts.
inline int touch_box(Block& block, const Place& place, const Box& box, const Operation& operation, Access access) {
  check_box(box);
  check_earlier_kernels(box.map.name, box.map.is_steady);
  const int bytes = int(std::min<i64>(box_bytes(box.map), 1 << 30));
  const int start = locate(place.array, place.offset, bytes / place.array.element_bytes), end = start + bytes;
  if (start % LINE_BYTES)
    trap("misaligned %s at line %d: shared byte %d is no multiple of 128", operation.name, operation.line, start);
  touch_bytes(block, start, end, operation, access);
  return start;
}

// Calls `move(shared, global, bytes)` for each chunk of the box, with as many of its bytes as lie in the tensor.
template <class Move> void for_each_chunk(Block& block, int start, const Box& box, Move move) {
  const TensorMap& map = box.map;
  const int width = row_bytes(map), rows = box_bytes(map) / width;
  const i64 left = box.corner[0] * map.stride_bytes[0], tensor_width = map.extents[0] * map.stride_bytes[0];
  for (int row = 0; row < rows; ++row) {
    bool inside = true;
    i64 offset = left;
    for (int dim = 1, rest = row; dim < map.rank; rest /= map.box[dim++]) {
      const i64 index = i64(box.corner[dim]) + rest % map.box[dim];
      inside &= index >= 0 && index < map.extents[dim];
      offset += index * map.stride_bytes[dim];
    }
    for (int at = 0; at < width; at += CHUNK_BYTES) {
      const int bytes = inside && left + at >= 0 ? std::clamp<i64>(tensor_width - left - at, 0, CHUNK_BYTES) : 0;
      if (bytes && map.address + offset + at + bytes > map.tensor_end) trap("a box of %s reaches past the end of its tensor", map.name);
      const int byte = start + row * width + at;
      move(&block.memory[map.is_swizzled ? swizzle(byte, width) : byte], map.address + (bytes ? offset + at : 0), bytes);
    }
  }
}

inline u32 round_to_tf32(u32 bits) {
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return (is_nan ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
}

inline void load_into(Block& block, const Place& target, const Place& place, const Box& box, int line) {
  Mbarrier& barrier = find_barrier(block, place, line);
  const int start = touch_box(block, target, box, {"TMA load", "mbarrier_wait", current, line, barrier.phase_end}, Access::write);
  for_each_chunk(block, start, box, [&](u8* shared, const u8* global, int bytes) {
    u32 words[CHUNK_BYTES / 4] = {};
    memcpy(words, global, bytes);
    if (box.map.rounds_to_tf32)
      for (u32& word : words) word = round_to_tf32(word);
    memcpy(shared, words, CHUNK_BYTES);
  });
  barrier.missing_bytes -= box_bytes(box.map);
  end_phase_if_complete(barrier);
}

inline void tma_load(const Place& target, const Place& barrier, const Box& box, int blocks, int line) {
  if (blocks == OWN_BLOCK) return load_into(*current->block, target, barrier, box, line);
  for (int rank = 0; rank < 16; ++rank)
    if (blocks >> rank & 1) load_into(reach_block(rank, "multicast"), target, barrier, box, line);
}

inline void tma_store(const Place& source, const Box& box, int line) {
  if (*std::min_element(box.corner, box.corner + box.rank) < 0)
    trap("the TMA store at line %d has a negative coordinate, which only a load may", line);
  const Operation store = {"TMA store", "tma_store_commit and tma_store_wait", current, line, store_queues[current].open};
  const int start = touch_box(*current->block, source, box, store, Access::read);
  for_each_chunk(*current->block, start, box, [](const u8* shared, u8* global, int bytes) { memcpy(global, shared, bytes); });
}

// Returns the floats to add. They count as being read until the wait for the reduction's commit group.
inline const float* start_bulk_reduction(const Place& source, int count, int line) {
  if (count <= 0 || count % 4) trap("the bulk reduction at line %d has %d floats, which is no positive multiple of 16 bytes", line, count);
  const Operation reduction = {"bulk reduction", "tma_store_commit and tma_store_wait", current, line, store_queues[current].open};
  const int start = locate(source.array, source.offset, count);
  touch_bytes(*current->block, start, start + count * 4, reduction, Access::read);
  return reinterpret_cast<const float*>(&current->block->memory[start]);
}

inline void tma_store_commit() { store_queues[current].commit(); }

inline void tma_store_wait(int pending) {
  const Stamp end = store_queues[current].all_but(pending);
  if (!current->knows(end)) current->past.acquire(clock_at(end));
}

}  // namespace emulator
