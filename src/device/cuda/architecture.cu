#include "device/cuda/cuda_stream.h"
#include "device/cuda/status.h"
#include "device/cuda/warpgroup.h"

namespace shardlm::gpu {
namespace {

// Its attributes tell which of the builds the GPU has loaded.
__global__ void __launch_bounds__(warp_lanes + (GPU_HAS_WARPGROUPS * warp_lanes)) probe() {}

}  // namespace

Architecture architecture_in_use() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(&probe)),
        "loading the kernels");
  return {attributes.ptxVersion, attributes.maxThreadsPerBlock > warp_lanes};
}

}  // namespace shardlm::gpu
