// Who last used each part of a block's shared memory.
#pragma once
#include <vector>

#include "clocks.h"

namespace emulator {

constexpr int LINE_BYTES = 128, CHUNK_BYTES = 16;

struct Thread;

// An access whose end a thread cannot take for granted.
struct Operation {
  const char* name = nullptr;
  const char* remedy = nullptr;  // What waits for its end.
  const Thread* issuer = nullptr;
  int line = 0;
  Stamp end;
};

// Of one byte. Two distinct readers are enough: whoever writes next differs from at least one.
struct History { Stamp write, read, other_read; };

// Boxes and operands are large, so they are tracked by the line, with a bit for each of its chunks.
struct BulkAccess {
  Operation operation;
  u8 chunks;
  bool writes;
};

struct Line {
  std::vector<History> bytes;  // Empty until a thread touches the line.
  std::vector<BulkAccess> bulk;
  u16 barriers = 0;  // A bit for each 8 bytes.
};

inline u8 chunks_of(int start, int bytes) {
  const int first = start % LINE_BYTES / CHUNK_BYTES, last = (start % LINE_BYTES + bytes - 1) / CHUNK_BYTES;
  return u8((2 << last) - (1 << first));
}

}  // namespace emulator
