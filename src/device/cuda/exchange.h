// Collectives on uneven, strided tensors, made from a library's collectives on dense bytes. Each
// adds the time it takes on the GPU to `spent_ns`, which is in the GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/split.h"
#include "device/cuda/workspace.h"

namespace shardlm::gpu {

// Queues a collective on the workspace's stream, in place. `bytes` is a multiple of 16.
using DenseCollective = std::function<void(std::byte* data, int64_t bytes)>;

// `all_gather` gets a slot of `bytes` for each rank, with this rank's filled in.
void gather_columns(Workspace& workspace, const Tensor& tensor, const Split& columns, int rank,
                    int64_t* spent_ns, const DenseCollective& all_gather);

// `all_reduce` gets the whole tensor.
void reduce_whole(Workspace& workspace, const Tensor& tensor, int64_t* spent_ns,
                  const DenseCollective& all_reduce);

// For a collective that needs no packing.
void run_timed(Workspace& workspace, int64_t* spent_ns, const std::function<void()>& collective);

}  // namespace shardlm::gpu
