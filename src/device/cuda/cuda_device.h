// Opens an NVIDIA GPU as a Device.
#pragma once

#include <memory>

#include "device/device.h"

namespace shardlm {

// A host's ranks take its visible GPUs in turn. Throws InputError if this build has no CUDA, or
// the host no driver or GPU.
std::unique_ptr<Device> open_cuda_device(int local_rank);

}  // namespace shardlm
