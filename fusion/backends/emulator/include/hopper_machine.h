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
  bool (*elect_one)(int line);
  void (*sync_warp)(int line);
  void (*set_registers)(int count, bool grows, int line);
  void (*griddepcontrol_wait)();

  void (*mbarrier_init)(const Place& barrier, int arrivals);
  void (*fence_mbarrier_init)();
  void (*mbarrier_arrive)(const Place& barrier, int block_rank, int bytes, int line);
  void (*mbarrier_wait)(const Place& barrier, int parity, int line);

  void (*check_box)(const Box& box);
  void (*tma_load)(const Place& target, const Place& barrier, const Box& box, int blocks, int line);
  void (*tma_store)(const Place& source, const Box& box, int line);
  void (*fence_proxy_async)();
  void (*tma_store_commit)();
  void (*tma_store_wait)(int pending);

  void (*move_matrices)(const Place& row, u32* words, bool turned, Access access, int line);

  void (*wgmma_fence)(int line);
  void (*multiply)(const Product& product, int line);
  void (*wgmma_commit)(int line);
  void (*wgmma_wait)(int pending, int line);
};

}  // namespace emulator
