// cp.async in commit groups. A copy lands as late as it may, and until then its target holds NaN.
#pragma once
#include <cstring>

#include "accesses.h"

namespace emulator {

inline void* copy_target(const SharedArray& array, i64 offset) {
  return shared_address(array, offset, CHUNK_BYTES / array.element_bytes, Access::write);
}

inline void cp_async(const SharedArray& array, i64 offset, const u32* words) {
  memset(copy_target(array, offset), 0xff, CHUNK_BYTES);
  current->copies.push_back({array, offset, {words[0], words[1], words[2], words[3]}, current->copy_groups});
}

inline void cp_async_commit() { ++current->copy_groups; }

inline void cp_async_wait(int pending) {
  std::vector<PendingCopy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < current->copy_groups; ++copy)
    memcpy(copy_target(copy->array, copy->offset), copy->words, CHUNK_BYTES);
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
