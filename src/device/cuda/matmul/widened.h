// GEMMs with weights that cuBLASLt cannot read: those of GGUF's quantized types, and f16 ones,
// whose inputs are f32. Slabs of their rows take turns in scratch memory, in the input's type.
#pragma once

#include "device/cuda/workspace.h"

namespace shardlm::gpu {

// The memory that multiply_weights needs. 0 for f32 and bf16.
int64_t widened_bytes(Workspace& workspace, const MatrixShape& shape);

// Runs `matmul` with the matrix's first padded rows as its right factor, one for each column of the
// output. `memory` is aligned to 256.
void multiply_weights(Workspace& workspace, const Matrix& weights, Matmul matmul,
                      std::byte* memory);

}  // namespace shardlm::gpu
