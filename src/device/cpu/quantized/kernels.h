// The pieces of the kernels on quantized matrices that one thread runs.
#pragma once

#include <cstdint>

#include "device/cpu/cpu_device.h"
#include "device/cpu/quantized/blocks.h"
#include "device/cpu/simd_kernels.h"

namespace shardlm {

// As pack_rows and add_row do for other formats.
void quantize_rows(Isa isa, const Tensor& rows, const Matrix& matrix, int64_t first_row);
void add_quantized_row(Isa isa, const Matrix& matrix, int64_t row, float* target);

// As SimdKernels::make_operands and SimdKernels::project.
void quantize_input(Isa isa, const Linear& kernel, Range tokens, Operands operands);
void project_quantized(Isa isa, const Linear& kernel, Operands operands, const LinearPiece& piece);

}  // namespace shardlm
