// wgmma. From a `multiply` until the wait for it, the sums are kept here, and their registers hold NaN. FP8 products are
// added in FP32, where a GPU keeps fewer bits.
#pragma once
#include <cstring>
#include <map>
#include <utility>

#include "async_proxy.h"
#include "collectives.h"
#include "hopper_machine.h"

namespace emulator {

constexpr int PRODUCT_ROWS = 64, MAX_COLUMNS = 256, DEPTH_BYTES = 32, MAX_DEPTH = 32, STRIP_COLUMNS = 8;
constexpr u32 IN_FLIGHT = 0x7fedead0;

// Eight columns of sums, which take four registers of each thread.
struct Strip {
  float sums[PRODUCT_ROWS][STRIP_COLUMNS];
  u32* registers[WARPGROUP_SIZE];
  Stamp end;

  float& sum(int thread, int word) { return sums[thread / 32 * 16 + thread % 32 / 4 + word / 2 * 8][thread % 4 * 2 + word % 2]; }
};

struct TensorCore {
  Queue queue;
  std::map<const u32*, Strip> strips;  // By the first thread's registers.
  bool has_begun = false;
};

static std::map<const Group*, TensorCore> tensor_cores;

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

inline float decode(const u8* element, OperandType type) {
  if (type == OperandType::tf32) return as_float(*reinterpret_cast<const u32*>(element) & ~0x1fffu);
  if (type == OperandType::e4m3) {
    const u32 magnitude = *element & 0x7f;
    return magnitude == 0x7f ? as_float(0x7fc00000) : as_float(u32(*element >> 7) << 31 | magnitude << 20) * 0x1p120f;
  }
  const u32 bits = type == OperandType::e5m2 ? *element << 8 : *reinterpret_cast<const u16*>(element);
  if (type == OperandType::bf16) return as_float(bits << 16);
  const u32 fields = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? as_float(fields | 0x7f800000) : as_float(fields) * 0x1p112f;
}

// By the index along K, and then that along M or N.
using Values = float[MAX_DEPTH][MAX_COLUMNS];

// The layout is the one that `matrix_descriptor` gives.
inline void read_operand(Values& values, const Operand& operand, int extent, const Operation& operation) {
  const auto& [array, offset] = operand.start;
  const int size = array.element_bytes, per_chunk = CHUNK_BYTES / size, strip = operand.strip;
  const int row_bytes = strip ? strip * size : operand.row_bytes;
  const int start = locate(array, offset, per_chunk);
  Block& block = *current->block;

  // Reads `count` elements of one row, and puts them `step` apart.
  const auto read_run = [&](int first, int count, float* value, int step) {
    if (first % row_bytes + count * size > row_bytes)
      trap("misaligned operand of the product at line %d: from shared byte %d, it crosses a row", operation.line, start);
    BulkAccess access = {operation, 0, false};
    for (int at = first; at < first + count * size; at += CHUNK_BYTES) {
      const int chunk = swizzle(at, row_bytes);
      locate(array, (chunk - array.byte_offset) / size, per_chunk);
      access.chunks |= chunks_of(chunk, CHUNK_BYTES);
      for (int i = 0; i < per_chunk; ++i, value += step) *value = decode(&block.memory[chunk + i * size], operand.type);
    }
    const int line = first / LINE_BYTES * LINE_BYTES;
    for (int t = 0; t < WARPGROUP_SIZE; t += WARP_SIZE) check_bulk(block, line, access, current->warpgroup->first[t]);
    record_bulk(block, line, access);
  };

  if (strip)
    for (int k = 0; k < DEPTH_BYTES / size; ++k)
      for (int at = 0; at < extent; at += strip)
        read_run(start + (at / strip * 64 + k) * row_bytes, std::min(extent - at, strip), &values[k][at], 1);
  else
    for (int at = 0; at < extent; ++at) read_run(start + at * row_bytes, DEPTH_BYTES / size, &values[0][at], MAX_COLUMNS);
}

inline Strip& take_strip(TensorCore& core, int first_register, int line) {
  const Group& warpgroup = *current->warpgroup;
  const auto [entry, is_new] = core.strips.try_emplace(offer_of<Product>(warpgroup, 0).sums + first_register);
  Strip& strip = entry->second;
  strip.end = core.queue.open;
  if (!is_new) return strip;
  if (!core.has_begun) trap("the product at line %d takes its registers with no wgmma_fence before it", line);
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) {
    u32* const words = strip.registers[thread] = offer_of<Product>(warpgroup, thread).sums + first_register;
    for (int word = 0; word < 4; ++word) strip.sum(thread, word) = as_float(std::exchange(words[word], IN_FLIGHT));
  }
  return strip;
}

inline void give_back(Strip& strip, int line) {
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread)
    for (int word = 0; word < 4; ++word)
      if (std::exchange(strip.registers[thread][word], __builtin_bit_cast(u32, strip.sum(thread, word))) != IN_FLIGHT)
        trap("the sums of a product were overwritten before the wgmma_wait at line %d", line);
}

inline void multiply(const Product& product, int line) {
  if (!meet_warpgroup("product", line, &product)) return;
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) {
    const Product& other = offer_of<Product>(*current->warpgroup, thread);
    if (other.a.start.offset != product.a.start.offset || other.b.start.offset != product.b.start.offset ||
        other.adds != product.adds)
      trap("the threads of a warpgroup differ in the operands of the product at line %d", line);
  }
  TensorCore& core = tensor_cores[current->warpgroup];
  const Operation operation = {"product", "wgmma_commit and wgmma_wait", current->warpgroup->first, line, core.queue.open};
  must_outlive(*current->block, operation);
  static Values a, b;
  read_operand(a, product.a, PRODUCT_ROWS, operation);
  read_operand(b, product.b, product.columns, operation);

  const int depth = DEPTH_BYTES / product.a.start.array.element_bytes;
  for (int left = 0; left < product.columns; left += STRIP_COLUMNS) {
    Strip& strip = take_strip(core, left / 2, line);
    for (int row = 0; row < PRODUCT_ROWS; ++row) {
      float sums[STRIP_COLUMNS] = {};
      for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
        for (int i = 0; i < STRIP_COLUMNS; ++i) sums[i] += a[k][row] * b[k][left + i];
      for (int i = 0; i < STRIP_COLUMNS; ++i) strip.sums[row][i] = product.adds ? strip.sums[row][i] + sums[i] : sums[i];
    }
  }
}

inline void wgmma_fence(int line) {
  if (meet_warpgroup("wgmma_fence", line)) tensor_cores[current->warpgroup].has_begun = true;
}

inline void wgmma_commit(int line) {
  if (meet_warpgroup("wgmma_commit", line)) tensor_cores[current->warpgroup].queue.commit();
}

inline void wgmma_wait(int pending, int line) {
  if (!meet_warpgroup("wgmma_wait", line)) return;
  TensorCore& core = tensor_cores[current->warpgroup];
  const Clock ended = clock_at(core.queue.all_but(pending));
  for (int thread = 0; thread < WARPGROUP_SIZE; ++thread) current->warpgroup->first[thread].past.acquire(ended);
  for (auto entry = core.strips.begin(); entry != core.strips.end();)
    if (ended.knows(entry->second.end)) {
      give_back(entry->second, line);
      core.has_begun = false;
      entry = core.strips.erase(entry);
    } else {
      ++entry;
    }
}

}  // namespace emulator
