// The CUDA runtime's side of a GPU queue.
#pragma once

#include <cstdint>
#include <memory>

#include "device/cuda/stream.h"

namespace shardlm::gpu {

// Zeros on the GPU that the runtime numbers `ordinal`.
Buffer allocate_on(int ordinal, int64_t bytes);

std::unique_ptr<Stream> create_cuda_stream(int ordinal, GpuTraits traits);

// The architecture whose code the current GPU runs, as in 80 for sm_80. A newer GPU runs older
// code if the build has nothing better. Throws InputError if it can run none.
int architecture_in_use();

}  // namespace shardlm::gpu
