// cp.async in commit groups. A copy lands as late as it may, and until then its target holds NaN.
#pragma once
#include <cstring>

#include "accesses.h"

namespace emulator {

inline void cp_async(const SharedArray& array, i64 offset, const u32* words, int count) {
  const int elements = 4 * count / array.element_bytes;
  memset(shared_address(array, offset, elements, Access::write), 0xff, 4 * count);
  current->copies.push_back({array, offset, elements, current->copy_groups});
  memcpy(current->copies.back().words, words, 4 * count);
}

inline void cp_async_commit() { ++current->copy_groups; }

inline void cp_async_wait(int pending) {
  std::vector<PendingCopy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < current->copy_groups; ++copy)
    memcpy(shared_address(copy->array, copy->offset, copy->count, Access::write), copy->words, copy->count * copy->array.element_bytes);
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
