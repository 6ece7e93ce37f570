// Runs a block of GPU threads on one host thread, each as a fiber. A warp runs on until it meets a
// barrier of the whole block, so a barrier that is missing shows as a wrong result.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "device/cuda/fragments.h"
#include "device/cuda/stream.h"

namespace shardlm::test {

struct PendingCopy {
  void* target;
  gpu::Chunk value;
  int group;
};

struct GpuThread {
  int index = 0;
  int block_threads = 0;
  gpu::BlockIndex block;
  void* shared_memory = nullptr;
  std::vector<PendingCopy> copies;
  int copy_groups = 0;
  bool has_waited = false;
};

// What one lane brings to an operation of its whole warp.
struct Offer {
  gpu::Chunk chunk{};
  std::array<uint32_t, 2> words{};
};

using WarpOffers = std::array<Offer, gpu::warp_lanes>;

// Calls `kernel` for every thread of the grid. Throws if the threads wait for each other for ever,
// if the grid is one that a GPU would refuse, or if no thread waited for earlier kernels.
void run_grid(const gpu::Grid& grid, const std::function<void()>& kernel);

// The rest are for the kernel to call.
GpuThread& this_gpu_thread();

// Waits for the whole warp. The result lasts until this lane's next call.
const WarpOffers& meet_warp(Offer offer);

// Waits for the whole block, and returns whether any thread brought true.
bool meet_block(bool flag);

}  // namespace shardlm::test
