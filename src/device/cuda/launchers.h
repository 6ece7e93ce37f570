// What a GPU can run. Each `enqueue` is in its operation's folder, and chooses GPU kernels and
// their grids. The queue refuses, by name, a kernel or a weight format that is not listed here.
#pragma once

#include <array>

#include "device/cuda/workspace.h"
#include "device/kernels.h"

namespace shardlm::gpu {

// Beside the coded ones.
constexpr std::array gpu_formats{WeightFormat::f32, WeightFormat::bf16, WeightFormat::q8,
                                 WeightFormat::q6,  WeightFormat::q4,   WeightFormat::f16};

void enqueue(Workspace& workspace, const Activate& kernel);
void enqueue(Workspace& workspace, const ActivateGradient& kernel);
void enqueue(Workspace& workspace, const SigmoidGate& kernel);
void enqueue(Workspace& workspace, const SigmoidGateGradient& kernel);
void enqueue(Workspace& workspace, const Attention& kernel);
void enqueue(Workspace& workspace, const SelfAttention& kernel);
void enqueue(Workspace& workspace, const SelfAttentionGradient& kernel);
void enqueue(Workspace& workspace, const DeltaRule& kernel);
void enqueue(Workspace& workspace, const Convolve& kernel);
void enqueue(Workspace& workspace, const ConvolveGradient& kernel);
void enqueue(Workspace& workspace, const DeltaScan& kernel);
void enqueue(Workspace& workspace, const DeltaScanGradient& kernel);
void enqueue(Workspace& workspace, const Route& kernel);
void enqueue(Workspace& workspace, const RouteGradient& kernel);
void enqueue(Workspace& workspace, const WeighRows& kernel);
void enqueue(Workspace& workspace, const WeighRowsGradient& kernel);
void enqueue(Workspace& workspace, const ExpertsUp& kernel);
void enqueue(Workspace& workspace, const ExpertsDown& kernel);
void enqueue(Workspace& workspace, const CrossEntropy& kernel);
void enqueue(Workspace& workspace, const Linear& kernel);
void enqueue(Workspace& workspace, const Matmul& kernel);
void enqueue(Workspace& workspace, const Normalize& kernel);
void enqueue(Workspace& workspace, const NormalizeGradient& kernel);
void enqueue(Workspace& workspace, const SumSquares& kernel);
void enqueue(Workspace& workspace, const AdamUpdate& kernel);
void enqueue(Workspace& workspace, const SgdUpdate& kernel);
void enqueue(Workspace& workspace, const RopeAngles& kernel);
void enqueue(Workspace& workspace, const Rotate& kernel);
void enqueue(Workspace& workspace, const Embed& kernel);
void enqueue(Workspace& workspace, const SelectRows& kernel);
void enqueue(Workspace& workspace, const GatherRows& kernel);
void enqueue(Workspace& workspace, const ScatterRows& kernel);
void enqueue(Workspace& workspace, const Convert& kernel);
void enqueue(Workspace& workspace, const Clear& kernel);
void enqueue(Workspace& workspace, const ColumnSums& kernel);
void enqueue(Workspace& workspace, const TopCandidates& kernel);

// What Embed and Linear call for a quantized matrix.
void enqueue_quantized(Workspace& workspace, const Embed& embed);
void enqueue_quantized(Workspace& workspace, const Linear& linear);

// And for one of GGUF's quantized types. Past this many tokens a Linear widens it for a GEMM, which
// moves about seven times the bytes of a matrix of 4 bits.
constexpr int64_t most_coded_tokens = 48;
void enqueue_coded(Workspace& workspace, const Embed& embed);
void enqueue_coded(Workspace& workspace, const Linear& linear);

// `words` is i32. In both, `first_row` counts the padding of a gated matrix's first half.
void enqueue_coded_rows(Workspace& workspace, const Tensor& words, const Matrix& target,
                        int64_t first_row);
// To f32 or bf16 rows with their padding, which are aligned.
void enqueue_decoding(Workspace& workspace, const Matrix& source, int64_t first_row,
                      const Tensor& target);

// From any floating-point dtype to f32, f16 or bf16.
void enqueue_conversion(Workspace& workspace, const Tensor& source, const Tensor& target);
// From any floating-point dtype. `first_row` counts the padding of a gated matrix's first half.
void enqueue_quantization(Workspace& workspace, const Tensor& rows, const Matrix& target,
                          int64_t first_row);

// A Linear takes its tokens in slabs if their sums would need more scratch memory than this.
constexpr int64_t most_sums_bytes = 256 * mebibyte;
// And a matrix that it must widen in slabs of this much, or of 128 rows.
constexpr int64_t most_widened_bytes = 128 * mebibyte;

// Of a matrix that is not quantized.
inline DType element_of(const Matrix& matrix) {
  return *traits_of(matrix.shape.format).element;
}

// Such a matrix is stored row by row, with the padding of each half after that half.
inline Tensor stored_rows(const Matrix& matrix) {
  return Tensor::dense(matrix.data, element_of(matrix), matrix.shape.padded_rows(),
                       matrix.shape.padded_columns());
}

}  // namespace shardlm::gpu
