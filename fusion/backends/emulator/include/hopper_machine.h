// The part of the interface to the runtime that only hopper.cuh uses.
#pragma once
#include "machine.h"

namespace emulator {

constexpr int MAX_RANK = 5;

// The emulator's CUtensorMap. tensor_maps.py checks it and fills it in.
struct TensorMap {
  const char* name;
  u8 *address, *tensor_end;
  i64 extents[MAX_RANK], stride_bytes[MAX_RANK];
  int box[MAX_RANK];
  u8 rank;
  bool rounds_to_tf32, is_swizzled, is_steady;
};

// The part of a tensor that one TMA instruction moves.
struct Box {
  const TensorMap& map;
  int rank, corner[MAX_RANK];
};

// An operand of wgmma in shared memory, laid out as operand_layouts.cuh describes.
struct Descriptor {
  Place start;
  int row_bytes;
  int depth;  // The DEPTH of an MN-major operand, or 0 for a K-major one.
};

// One thread's view of one wgmma.
struct Mma {
  int n;
  OperandType a_type, b_type;
  const u32* a_fragment;  // Null if A is in shared memory.
  Descriptor a, b;
  bool accumulate;
  u32* accumulator;
};

// Stands for the running thread's own block, where a block's rank or a multicast mask is expected.
constexpr int OWN_BLOCK = -0x7fffffff;

// The runtime's functions behind those of hopper.cuh. `line` is the caller's source line, for messages.
struct Hopper {
  bool (*elect_one)(int line);
  void (*set_registers)(int count, bool grows, int line);

  void (*mbarrier_init)(const Place& barrier, int arrivals);
  void (*fence_mbarrier_init)();
  void (*mbarrier_arrive)(const Place& barrier, int block_rank, int bytes, int line);
  void (*mbarrier_wait)(const Place& barrier, int parity, int line);

  void (*check_box)(const Box& box);
  void (*tma_load)(const Place& target, const Place& barrier, const Box& box, int blocks, int line);
  void (*tma_store)(const Place& source, const Box& box, int line);
  const float* (*start_bulk_reduction)(const Place& source, int count, int line);
  void (*fence_proxy_async)();
  void (*tma_store_commit)();
  void (*tma_store_wait)(int pending);

  void (*wgmma_fence)(int line);
  void (*wgmma)(const Mma& mma, int line);
  void (*wgmma_commit)(int line);
  void (*wgmma_wait)(int pending, int line);
};

}  // namespace emulator
