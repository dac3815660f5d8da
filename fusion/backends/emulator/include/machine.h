// The interface between a compiled kernel and the emulator's runtime, which are separate shared objects.
#pragma once
#include "types.cuh"

namespace emulator {

struct Dim3 { u32 x, y, z; };

// kernel.py fills these.
struct Argument {
  u64 bits;  // A tensor's address, or a scalar's value.
  i64 span_bytes;
  const char* name;
  bool is_steady;  // Whether the tensor may be loaded before griddepcontrol_wait.
};

struct SharedArray {
  int byte_offset, count, element_bytes;
};

enum class Access { read, write };

// An element of an array in shared memory.
struct Place {
  SharedArray array;
  i64 offset;
};

enum class OperandType { bf16, f16, tf32, e4m3, e5m2, s8 };

struct Hopper;

// The running thread's view of the device. A call that finds a fault ends the launch, and does not return.
struct Machine {
  Dim3 thread_index, block_index, block_size, grid_size;

  // Offsets and counts are in elements.
  void* (*global_address)(const Argument& tensor, int element_bytes, i64 offset, int count);
  void* (*shared_address)(const SharedArray& array, i64 offset, int count, Access access);
  void* (*remote_address)(const SharedArray& array, i64 offset, int count, int block_rank, int line);

  // Threads that meet must come from the same source line.
  u64 (*shuffle)(u64 bits, int lane, bool is_xor_mask, int line);
  void (*barrier)(int line);
  void (*cluster_arrive)(bool releases, int line);
  void (*cluster_wait)(int line);
  void (*griddepcontrol_wait)();

  // The functions behind those of ampere.cuh.
  void (*sync_warp)(int line);
  u32 (*ballot)(bool holds, int line);
  void (*named_barrier)(int id, int threads, bool waits, int line);
  void (*cp_async)(const SharedArray& array, i64 offset, const u32* words, int count);
  void (*cp_async_commit)();
  void (*cp_async_wait)(int pending);
  void (*move_matrices)(const Place& row, u32* words, bool transposed, Access access, int line);
  void (*mma_sync)(u32* d, const u32* a, const u32* b, OperandType a_type, OperandType b_type, int line);

  void (*trap)(const char* format, ...);

  const Hopper* hopper;
};

// What a kernel's library exports. It runs one thread.
using Entry = void (*)(const Machine* machine, const Argument* arguments);

}  // namespace emulator
