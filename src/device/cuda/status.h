// Turns the CUDA runtime's error codes into exceptions.
#pragma once

#include <cuda_runtime_api.h>

namespace shardlm::gpu {

// `doing` completes "while ...". Running out of memory is an InputError.
void check(cudaError_t status, const char* doing);

}  // namespace shardlm::gpu
