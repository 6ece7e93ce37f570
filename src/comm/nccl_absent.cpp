// Stands in for NCCL in a build without it.
#include "comm/nccl_link.h"

namespace shardlm {

std::unique_ptr<TensorLink> link_through_nccl(Communicator& /*communicator*/, Device& /*device*/,
                                              Queue& /*queue*/) {
  return nullptr;
}

}  // namespace shardlm
