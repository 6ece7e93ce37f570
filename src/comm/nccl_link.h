// Carries GPU tensors between ranks through NCCL.
#pragma once

#include <memory>

#include "comm/tensor_link.h"

namespace shardlm {

// Collective, and only for jobs in which every rank has a GPU of its own. Returns null on every
// rank if this build has no NCCL.
std::unique_ptr<TensorLink> link_through_nccl(Communicator& communicator, Device& device,
                                              Queue& queue);

}  // namespace shardlm
