#include "device/cuda/cuda_stream.h"
#include "device/cuda/status.h"

namespace shardlm::gpu {
namespace {

__global__ void probe() {}

}  // namespace

int architecture_in_use() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(&probe)),
        "loading the kernels");
  return attributes.ptxVersion;
}

}  // namespace shardlm::gpu
