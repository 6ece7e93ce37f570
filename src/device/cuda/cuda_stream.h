// The CUDA runtime's side of a GPU queue.
#pragma once

#include <cstdint>
#include <memory>

#include "device/cuda/stream.h"

namespace shardlm::gpu {

// Zeros on the GPU that the runtime numbers `ordinal`.
Buffer allocate_on(int ordinal, int64_t bytes);

std::unique_ptr<Stream> create_cuda_stream(int ordinal, GpuTraits traits);

struct Architecture {
  int version;  // as in 80 for sm_80
  bool has_warpgroups;
};

// That of the code which the current GPU runs. A newer GPU runs older code if the build has nothing
// better. Throws InputError if it can run none.
Architecture architecture_in_use();

}  // namespace shardlm::gpu
