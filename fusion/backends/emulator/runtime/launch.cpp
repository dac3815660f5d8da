// Runs a grid, one cluster at a time, with a fiber for each thread.
#include "accesses.h"
#include "cluster.h"
#include "collectives.h"
#include "cp_async.h"
#include "deadlocks.h"
#include "ldmatrix.h"
#include "mbarrier.h"
#include "mma_sync.h"
#include "named_barriers.h"
#include "setmaxnreg.h"
#include "tma.h"
#include "wgmma.h"

namespace emulator {
namespace {

constexpr Hopper HOPPER = {
    elect_one, set_registers,
    mbarrier_init, fence_mbarrier_init, mbarrier_arrive, mbarrier_wait,
    check_box, tma_load, tma_store, start_bulk_reduction, fence_proxy_async, tma_store_commit, tma_store_wait,
    wgmma_fence, wgmma, wgmma_commit, wgmma_wait};

void thread_main() {
  launch.entry(&machine, launch.arguments);
  Block& block = *current->block;
  if (--block.running == 0) {
    check_exit(block);
    check_register_pool(block);
  }
  suspend(State::exited);
}

int block_threads() { return launch.block.x * launch.block.y * launch.block.z; }

void divide(const Group& whole, int size, std::vector<Group>& parts) {
  parts.clear();
  for (int at = 0; at < whole.size; at += size) parts.push_back({whole.first + at, std::min(size, whole.size - at)});
}

void start_block(int rank, Dim3 index) {
  const int count = block_threads();
  Thread* const threads = &cluster.threads[rank * count];
  Block& block = cluster.blocks[rank];
  block.index = index;
  block.threads = {threads, count};
  divide(block.threads, WARP_SIZE, block.warps);
  divide(block.threads, WARPGROUP_SIZE, block.warpgroups);
  block.running = count;
  // TMA boxes and wgmma operands may include bytes that were never written, as long as no result depends on them. These are NaN.
  block.memory.assign((launch.shared_bytes + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES, 0xff);
  block.lines.assign(block.memory.size() / LINE_BYTES, {});
  block.users.clear();
  int t = 0;
  for (u32 z = 0; z < launch.block.z; ++z)
    for (u32 y = 0; y < launch.block.y; ++y)
      for (u32 x = 0; x < launch.block.x; ++x, ++t) {
        const Stamp start = {u32(rank * count + t), 1};
        threads[t] = {{x, y, z}, &block, &block.warps[t / WARP_SIZE], &block.warpgroups[t / WARPGROUP_SIZE], start};
        wake(threads[t]);
      }
}

void start_cluster(Dim3 first_block) {
  cluster.arrived = cluster.phases = 0;
  cluster.releases = {};
  cluster.actors = cluster.threads.size();
  cluster.earlier_kernels = {cluster.actors++, 1};
  if (launch.starts_early) cluster.after_earlier_kernels = clock_at(cluster.earlier_kernels);
  mbarriers.clear();
  named_barriers.clear();
  store_queues.clear();
  tensor_cores.clear();
  register_counts.clear();
  for (int rank = 0; rank < launch.cluster_blocks; ++rank)
    start_block(rank, {first_block.x + rank, first_block.y, first_block.z});
}

// False if it met a fault.
bool run_cluster(Dim3 first_block) {
  start_cluster(first_block);
  while (!cluster.ready.empty()) {
    Thread& thread = *cluster.ready.front();
    cluster.ready.pop_front();
    resume(thread, thread_main);
    if (*fault) return false;
  }
  for (const Thread& thread : cluster.threads)
    if (thread.state != State::exited) {
      record_deadlock(thread);
      return false;
    }
  return true;
}

void run_grid() {
  for (u32 z = 0; z < launch.grid.z; ++z)
    for (u32 y = 0; y < launch.grid.y; ++y)
      for (u32 x = 0; x < launch.grid.x; x += launch.cluster_blocks)
        if (!run_cluster({x, y, z})) return;
}

}  // namespace

// Returns the fault's description, which lasts until the next launch, or null.
extern "C" __attribute__((visibility("default"))) const char* emulator_launch(const Launch* request) {
  launch = *request;
  machine = {{}, {}, launch.block, launch.grid,
             global_address, shared_address, remote_address, shuffle, barrier, cluster_arrive, cluster_wait,
             griddepcontrol_wait, sync_warp, ballot, named_barrier, cp_async, cp_async_commit, cp_async_wait,
             move_matrices, mma_sync, trap, &HOPPER};
  *fault = '\0';
  cluster.blocks.resize(launch.cluster_blocks);
  cluster.threads.resize(launch.cluster_blocks * block_threads());
  run_grid();
  for (Thread& abandoned : cluster.threads)
    if (abandoned.stack) stacks.give_back(abandoned.stack);
  cluster = {};
  return *fault ? fault : nullptr;
}

}  // namespace emulator
