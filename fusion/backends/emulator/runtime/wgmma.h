// wgmma. Its arithmetic is done at once, but until the wait for it the accumulator is kept here, and its registers hold NaN.
// FP8 operands accumulate in full FP32, where a GPU keeps fewer bits.
#pragma once
#include <cstring>
#include <deque>
#include <map>
#include <utility>

#include "async_proxy.h"
#include "collectives.h"
#include "hopper_machine.h"
#include "operand_types.h"

namespace emulator {

constexpr int MMA_M = 64, MAX_N = 256, K_BYTES = 32, MAX_K = 32, SUBTILE_N = 8, FRAGMENT_BYTES = 16;
constexpr u32 IN_FLIGHT = 0x7fedead0;

// The first of the two rows that a thread holds, in an accumulator or an A fragment. The other is 8 further on.
inline int first_row(int thread) { return thread / WARP_SIZE * 16 + thread % WARP_SIZE / 4; }

// An m64n8 part of an accumulator in flight. It takes four registers of each thread. For int8, the floats hold the bits of int32.
struct Subtile {
  float values[MMA_M][SUBTILE_N];
  u32* registers[WARPGROUP_SIZE];
  Stamp end;

  float& value(int thread, int word) { return values[first_row(thread) + word / 2 * 8][thread % 4 * 2 + word % 2]; }
};

// An A operand in registers, which must keep its contents while the wgmma is in flight.
struct RegisterOperand {
  const u32* registers[WARPGROUP_SIZE];
  u8 contents[WARPGROUP_SIZE][FRAGMENT_BYTES];
  int line;
  Stamp end;
};

// The state of one warpgroup's wgmmas.
struct TensorCore {
  Queue queue;
  std::map<const u32*, Subtile> subtiles;  // By the address of the first thread's registers.
  std::deque<RegisterOperand> register_operands;
  bool is_fenced = false;  // Whether a wgmma_fence has come since a wait last returned an accumulator.
  // Each thread's stack, and so its registers, as they were at the latest wgmma_fence.
  std::vector<char> stacks_at_fence[WARPGROUP_SIZE];
};

static std::map<const Group*, TensorCore> tensor_cores;

// An operand's elements, indexed along K and then along M or N.
using Values = float[MAX_K][MAX_N];

// `extent` is M or N.
inline void read_shared_operand(Values& values, const Descriptor& operand, OperandType type, int extent, const Operation& operation) {
  const auto& [array, offset] = operand.start;
  const int size = array.element_bytes, per_chunk = CHUNK_BYTES / size;
  const int row_bytes = operand.row_bytes, width = row_bytes / size;
  const int start = locate(array, offset, per_chunk);
  Block& block = *current->block;

  // Reads `count` elements of one row, and puts them `step` apart.
  const auto read_row = [&](int first, int count, float* value, int step) {
    if (first % row_bytes + count * size > row_bytes)
      trap("misaligned operand of the wgmma at line %d: from shared byte %d, it crosses a row", operation.line, start);
    BulkAccess access = {operation, 0, false};
    for (int at = first; at < first + count * size; at += CHUNK_BYTES) {
      const int chunk = swizzle(at, row_bytes);
      locate(array, (chunk - array.byte_offset) / size, per_chunk);
      access.chunks |= chunks_of(chunk, CHUNK_BYTES);
      for (int i = 0; i < per_chunk; ++i, value += step) *value = decode(&block.memory[chunk + i * size], type);
    }
    const int line = first / LINE_BYTES * LINE_BYTES;
    for (int t = 0; t < WARPGROUP_SIZE; t += WARP_SIZE) check_bulk(block, line, access, current->warpgroup->first[t]);
    record_bulk(block, line, access);
  };

  if (operand.depth)
    for (int k = 0; k < K_BYTES / size; ++k)
      for (int at = 0; at < extent; at += width)
        read_row(start + (at / width * operand.depth + k) * row_bytes, std::min(extent - at, width), &values[k][at], 1);
  else
    for (int at = 0; at < extent; ++at) read_row(start + at * row_bytes, K_BYTES / size, &values[0][at], MAX_N);
}

// A write that leaves the same bits in a register cannot be seen.
inline bool is_unchanged_since_fence(const TensorCore& core, int thread, const u32* fragment) {
  const std::vector<char>& before = core.stacks_at_fence[thread];
  const size_t depth = current->warpgroup->first[thread].stack - reinterpret_cast<const char*>(fragment);
  return depth <= before.size() && memcmp(&before[before.size() - depth], fragment, FRAGMENT_BYTES) == 0;
}

// Reads A from the threads' fragments, whose layout the prelude gives at `wgmma_rs`.
inline void read_register_operand(Values& values, TensorCore& core, OperandType type, int element_bytes, int line) {
  RegisterOperand& operand = core.register_operands.emplace_back();
  operand.line = line, operand.end = core.queue.open;
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) {
    const u32* const fragment = operand.registers[thread] = offer_of<Mma>(*current->warpgroup, thread).a_fragment;
    if (!is_unchanged_since_fence(core, thread, fragment))
      trap("the wgmma at line %d reads A from registers with no wgmma_fence since they were written", line);
    memcpy(operand.contents[thread], fragment, FRAGMENT_BYTES);
    for (int byte = 0; byte < FRAGMENT_BYTES; byte += element_bytes) {
      const int word = byte / 4, k = (word / 2 * 16 + thread % 4 * 4 + byte % 4) / element_bytes;
      values[k][first_row(thread) + word % 2 * 8] = decode(&operand.contents[thread][byte], type);
    }
  }
}

// Moves a subtile of the accumulator out of its registers, unless an earlier wgmma in flight has done so.
inline Subtile& take_subtile(TensorCore& core, int first_register, int line) {
  const Group& warpgroup = *current->warpgroup;
  const auto [entry, is_new] = core.subtiles.try_emplace(offer_of<Mma>(warpgroup, 0).accumulator + first_register);
  Subtile& subtile = entry->second;
  subtile.end = core.queue.open;
  if (!is_new) return subtile;
  if (!core.is_fenced) trap("the wgmma at line %d takes its accumulator with no wgmma_fence before it", line);
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) {
    u32* const words = subtile.registers[thread] = offer_of<Mma>(warpgroup, thread).accumulator + first_register;
    for (int word = 0; word < 4; ++word) subtile.value(thread, word) = as_float(std::exchange(words[word], IN_FLIGHT));
  }
  return subtile;
}

inline void return_subtile(Subtile& subtile, int line) {
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread)
    for (int word = 0; word < 4; ++word)
      if (std::exchange(subtile.registers[thread][word], __builtin_bit_cast(u32, subtile.value(thread, word))) != IN_FLIGHT)
        trap("the accumulator of a wgmma was overwritten before the wgmma_wait at line %d", line);
}

inline void check_unchanged(const RegisterOperand& operand, int line) {
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread)
    if (memcmp(operand.registers[thread], operand.contents[thread], FRAGMENT_BYTES))
      trap("the A registers of the wgmma at line %d were overwritten before the wgmma_wait at line %d", operand.line, line);
}

// One instruction's dot product of int8 is below 2^24, so it is exact as a float. The accumulator wraps around.
inline float add_dot(float total, float dot, const Mma& mma) {
  if (mma.a_type != OperandType::s8) return mma.accumulate ? total + dot : dot;
  return as_float((mma.accumulate ? __builtin_bit_cast(u32, total) : 0) + u32(int(dot)));
}

inline void wgmma(const Mma& mma, int line) {
  if (!meet_warpgroup("wgmma", line, &mma)) return;
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) {
    const Mma& other = offer_of<Mma>(*current->warpgroup, thread);
    if (other.a.start.offset != mma.a.start.offset || other.b.start.offset != mma.b.start.offset ||
        other.accumulate != mma.accumulate)
      trap("the threads of a warpgroup differ in the operands of the wgmma at line %d", line);
  }
  TensorCore& core = tensor_cores[current->warpgroup];
  const Operation operation = {"wgmma", "wgmma_commit and wgmma_wait", current->warpgroup->first, line, core.queue.open};
  must_outlive(*current->block, operation);
  const int element_bytes = mma.b.start.array.element_bytes;
  static Values a, b;
  if (mma.a_fragment) read_register_operand(a, core, mma.a_type, element_bytes, line);
  else read_shared_operand(a, mma.a, mma.a_type, MMA_M, operation);
  read_shared_operand(b, mma.b, mma.b_type, mma.n, operation);

  const int k_extent = K_BYTES / element_bytes;
  for (int column = 0; column < mma.n; column += SUBTILE_N) {
    Subtile& subtile = take_subtile(core, column / 2, line);
    for (int row = 0; row < MMA_M; ++row) {
      float dots[SUBTILE_N] = {};
      for (int k = 0; k < k_extent; ++k)
#pragma GCC unroll 8
        for (int i = 0; i < SUBTILE_N; ++i) dots[i] += a[k][row] * b[k][column + i];
      for (int i = 0; i < SUBTILE_N; ++i) subtile.values[row][i] = add_dot(subtile.values[row][i], dots[i], mma);
    }
  }
}

inline void wgmma_fence(int line) {
  TensorCore& core = tensor_cores[current->warpgroup];
  char* const frame = static_cast<char*>(__builtin_frame_address(0));
  core.stacks_at_fence[current - current->warpgroup->first].assign(frame, current->stack);
  if (meet_warpgroup("wgmma_fence", line)) core.is_fenced = true;
}

inline void wgmma_commit(int line) {
  if (meet_warpgroup("wgmma_commit", line)) tensor_cores[current->warpgroup].queue.commit();
}

inline void wgmma_wait(int pending, int line) {
  if (!meet_warpgroup("wgmma_wait", line)) return;
  TensorCore& core = tensor_cores[current->warpgroup];
  const Clock ended = clock_at(core.queue.all_but(pending));
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) current->warpgroup->first[thread].past.acquire(ended);
  for (auto& operands = core.register_operands; !operands.empty() && ended.knows(operands.front().end); operands.pop_front())
    check_unchanged(operands.front(), line);
  for (auto entry = core.subtiles.begin(); entry != core.subtiles.end();)
    if (ended.knows(entry->second.end)) {
      return_subtile(entry->second, line);
      core.is_fenced = false;
      entry = core.subtiles.erase(entry);
    } else {
      ++entry;
    }
}

}  // namespace emulator
