// Who last used each part of a block's shared memory.
#pragma once
#include <vector>

#include "clocks.h"

namespace emulator {

constexpr int LINE_BYTES = 128, CHUNK_BYTES = 16;

struct Thread;

// An asynchronous or remote access, which a thread must synchronise with to know that it is complete.
struct Operation {
  const char* name = nullptr;
  const char* remedy = nullptr;  // The calls that wait for it, for messages.
  const Thread* issuer = nullptr;
  int line = 0;
  Stamp end;  // Its completion.
};

// The latest accesses to one byte. Two distinct readers are enough: whoever writes next differs from at least one.
struct History { Stamp write, read, other_read; };

// An access by TMA or wgmma. These are large, so they are tracked by the 128-byte line, with a bit for each 16-byte chunk.
struct BulkAccess {
  Operation operation;
  u8 chunks;
  bool writes;
};

struct Line {
  std::vector<History> bytes;  // Empty until a thread touches the line.
  std::vector<BulkAccess> bulk;
  u16 barriers = 0;  // A bit for each 8 bytes, set where an mbarrier lies.
};

inline u8 chunks_of(int start, int bytes) {
  const int first = start % LINE_BYTES / CHUNK_BYTES, last = (start % LINE_BYTES + bytes - 1) / CHUNK_BYTES;
  return u8((2 << last) - (1 << first));
}

}  // namespace emulator
