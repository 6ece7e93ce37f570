#include "device/cuda/status.h"

#include <fmt/format.h>

#include <stdexcept>

#include "base/error.h"

namespace shardlm::gpu {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) {
    return;
  }
  // Otherwise the next launch would report this error again.
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation) {
    throw InputError(
        "--device cuda: the GPU ran out of memory while {}. Stop other programs that use it, or "
        "spread the model over more GPUs with --ranks",
        doing);
  }
  if (status == cudaErrorNoKernelImageForDevice) {
    throw InputError(
        "--device cuda: this build has no code for this GPU. Add its architecture to CUDAARCHS "
        "and run `./dev build cuda` again");
  }
  throw std::runtime_error(
      fmt::format("CUDA failed while {}: {}", doing, cudaGetErrorString(status)));
}

}  // namespace shardlm::gpu
