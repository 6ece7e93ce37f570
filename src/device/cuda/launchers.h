// For each kernel of a Queue: the choice of GPU kernels and their grids.
#pragma once

#include "device/cuda/workspace.h"
#include "device/kernels.h"
#include "device/training_kernels.h"

namespace shardlm::gpu {

// A Linear takes its tokens in slabs if their sums would need more scratch memory than this.
constexpr int64_t most_sums_bytes = 256 * mebibyte;

// An f32 or bf16 matrix is stored row by row, with the padding of each half after that half.
inline Tensor stored_rows(const Matrix& matrix) {
  return Tensor::dense(matrix.data, activation_dtype(matrix.shape.format),
                       matrix.shape.padded_rows(), matrix.shape.padded_columns());
}

// No output of these may be empty.
void enqueue(Workspace& workspace, const Embed& kernel);
void enqueue(Workspace& workspace, const SelectRows& kernel);
void enqueue(Workspace& workspace, const Linear& kernel);
void enqueue(Workspace& workspace, const RopeAngles& kernel);
void enqueue(Workspace& workspace, const Attention& kernel);
void enqueue(Workspace& workspace, const TopCandidates& kernel);

// These two take the place of the above for a quantized matrix.
void enqueue_quantized(Workspace& workspace, const Embed& embed);
void enqueue_quantized(Workspace& workspace, const Linear& linear);

void enqueue(Workspace& workspace, const Matmul& kernel);
void enqueue(Workspace& workspace, const Convert& kernel);
void enqueue(Workspace& workspace, const Clear& kernel);
void enqueue(Workspace& workspace, const GatherRows& kernel);
void enqueue(Workspace& workspace, const ScatterRows& kernel);
void enqueue(Workspace& workspace, const ColumnSums& kernel);
void enqueue(Workspace& workspace, const Normalize& kernel);
void enqueue(Workspace& workspace, const NormalizeGradient& kernel);
void enqueue(Workspace& workspace, const Activate& kernel);
void enqueue(Workspace& workspace, const ActivateGradient& kernel);
void enqueue(Workspace& workspace, const Rotate& kernel);
void enqueue(Workspace& workspace, const SelfAttention& kernel);
void enqueue(Workspace& workspace, const SelfAttentionGradient& kernel);
void enqueue(Workspace& workspace, const CrossEntropy& kernel);
void enqueue(Workspace& workspace, const SumSquares& kernel);
void enqueue(Workspace& workspace, const AdamUpdate& kernel);
void enqueue(Workspace& workspace, const SgdUpdate& kernel);

// From any floating-point dtype to f32 or bf16.
void enqueue_conversion(Workspace& workspace, const Tensor& source, const Tensor& target);
// From any floating-point dtype. `first_row` counts the padding of a gated matrix's first half.
void enqueue_quantization(Workspace& workspace, const Tensor& rows, const Matrix& target,
                          int64_t first_row);

}  // namespace shardlm::gpu
