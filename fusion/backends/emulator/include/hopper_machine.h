// The part of the interface to the runtime that only hopper.cuh uses.
#pragma once
#include "machine.h"

namespace emulator {

constexpr int MAX_RANK = 5;

// tensor_maps.py fills this, and has checked it.
struct TensorMap {
  const char* name;
  u8* address;
  int rank;
  bool rounds_to_tf32;
  i64 extents[MAX_RANK], stride_bytes[MAX_RANK];
  int box[MAX_RANK];
};

struct Box {
  const TensorMap& map;
  int rank, corner[MAX_RANK];
};

struct Place {
  SharedArray array;
  i64 offset;
};

enum class OperandType { bf16, f16, tf32, e4m3, e5m2 };

struct Operand {
  Place start;
  OperandType type;
  int strip, row_bytes;
};

struct Product {
  int columns;
  Operand a, b;
  bool adds;
  u32* sums;
};

// In place of a block's rank, or of a set of blocks.
constexpr int OWN_BLOCK = -0x7fffffff;

struct Hopper {
  bool (*elected)(int line);
  void (*sync_warp)(int line);
  void (*set_registers)(int count, bool grows, int line);
  void (*await_earlier_kernels)();

  void (*init_barrier)(const Place& barrier, int arrivals);
  void (*publish_barriers)();
  void (*arrive)(const Place& barrier, int block_rank, int bytes, int line);
  void (*await_phase)(const Place& barrier, int parity, int line);

  void (*check_box)(const Box& box);
  void (*load_box)(const Place& target, const Place& barrier, const Box& box, int blocks, int line);
  void (*store_box)(const Place& source, const Box& box, int line);
  void (*publish_writes)();
  void (*commit_stores)();
  void (*await_stores)(int pending);

  void (*move_matrices)(const Place& row, u32* words, bool turned, Access access, int line);

  void (*begin_products)(int line);
  void (*multiply)(const Product& product, int line);
  void (*commit_products)(int line);
  void (*await_products)(int pending, int line);
};

}  // namespace emulator
