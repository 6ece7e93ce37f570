// Stands in for the CUDA back end in a build without it.
#include "base/error.h"
#include "device/cuda/cuda_device.h"

namespace shardlm {

std::unique_ptr<Device> open_cuda_device(int /*local_rank*/) {
  throw InputError(
      "--device cuda: this build has no CUDA back end. Run `./dev build cuda` and use "
      "build/cuda/bin/shardlm, or use --device cpu");
}

}  // namespace shardlm
