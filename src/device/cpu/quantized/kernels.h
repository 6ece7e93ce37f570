// The pieces of the kernels on quantized matrices that one thread runs.
#pragma once

#include <cstdint>

#include "device/cpu/cpu_device.h"
#include "device/kernels.h"

namespace shardlm {

// As pack_rows and add_row do for other formats.
void quantize_rows(Isa isa, const Tensor& rows, const Matrix& matrix, int64_t first_row);
void add_quantized_row(Isa isa, const Matrix& matrix, int64_t row, float* target);

// Turns rows of f32 operands into OperandBlocks, in place.
void quantize_operands(Isa isa, WeightFormat format, const Tensor& operands);
// As SimdKernels::project.
void project_quantized(Isa isa, const Linear& kernel, const Tensor& operands, Range tokens,
                       Range outputs);

}  // namespace shardlm
