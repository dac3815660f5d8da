// Runs a grid, one cluster at a time, with a fiber for each thread.
#include "accesses.h"
#include "cluster.h"
#include "collectives.h"

namespace emulator {
namespace {

void thread_main() {
  launch.entry(&machine, launch.arguments);
  Block& block = *current->block;
  if (--block.running == 0 && block.cluster_waits < block.cluster_waits_needed)
    trap("this block has exited with no cluster barrier since a remote store to it");
  suspend(State::exited, 0);
}

int block_threads() { return launch.block.x * launch.block.y * launch.block.z; }
int block_warps() { return (block_threads() + WARP_SIZE - 1) / WARP_SIZE; }

void start_block(int rank, Dim3 index) {
  const int count = block_threads();
  Thread* const threads = &cluster.threads[rank * count];
  Group* const warps = &cluster.warps[rank * block_warps()];
  Block& block = cluster.blocks[rank];
  block.index = index;
  block.threads = {threads, count};
  block.running = count;
  block.barriers = block.cluster_waits = block.cluster_waits_needed = 0;
  block.memory.resize(launch.shared_bytes);
  block.history.assign(launch.shared_bytes, {});
  for (int w = 0; w < block_warps(); ++w)
    warps[w] = {threads + w * WARP_SIZE, std::min(WARP_SIZE, count - w * WARP_SIZE)};
  int t = 0;
  for (u32 z = 0; z < launch.block.z; ++z)
    for (u32 y = 0; y < launch.block.y; ++y)
      for (u32 x = 0; x < launch.block.x; ++x, ++t) {
        threads[t] = {{x, y, z}, &block, &warps[t / WARP_SIZE]};
        wake(threads[t]);
      }
}

// False if it met a fault.
bool run_cluster(Dim3 first_block) {
  cluster.arrived = cluster.phases = 0;
  for (int rank = 0; rank < launch.cluster_blocks; ++rank)
    start_block(rank, {first_block.x + rank, first_block.y, first_block.z});
  while (!cluster.ready.empty()) {
    Thread& thread = *cluster.ready.front();
    cluster.ready.pop_front();
    resume(thread, thread_main);
    if (*fault) return false;
  }
  for (const Thread& thread : cluster.threads)
    if (thread.state != State::exited) {
      record_stall(thread);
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
             global_address, shared_address, remote_address, shuffle, barrier, cluster_arrive, cluster_wait, trap};
  *fault = '\0';
  cluster.blocks.resize(launch.cluster_blocks);
  cluster.warps.resize(launch.cluster_blocks * block_warps());
  cluster.threads.resize(launch.cluster_blocks * block_threads());
  run_grid();
  for (Thread& abandoned : cluster.threads)
    if (abandoned.stack) stacks.give_back(abandoned.stack);
  cluster = {};
  return *fault ? fault : nullptr;
}

}  // namespace emulator
