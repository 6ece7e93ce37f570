// What a Linear does to its sums: bias, activation, gate and residual.
#pragma once

#include "device/cuda/activation/functions.h"
#include "device/cuda/common.h"
#include "device/ops/matmul.h"

namespace shardlm::gpu {

struct Epilogue {
  const float* bias;
  Activation activation;
  bool gated;
  bool accumulate;
  Tensor output;

  static Epilogue of(const Linear& linear) {
    return {linear.bias.empty() ? nullptr : linear.bias.row<float>(0), linear.activation,
            linear.weights.shape.gated, linear.accumulate, linear.output};
  }

  GPU_FUNCTION float residual(int token, int column) const {
    return accumulate ? row_of<float>(output, token)[column] : 0.0F;
  }

  // `gated_sum` is from the second half of a gated matrix.
  GPU_FUNCTION float apply(int column, float sum, float gated_sum) const {
    if (bias != nullptr) {
      sum += bias[column];
      gated_sum += gated ? bias[output.columns + column] : 0.0F;
    }
    const float activated = activate(activation, sum).value;
    return gated ? activated * gated_sum : activated;
  }
};

// After a GEMM. A thread takes four outputs.
struct EpilogueKernel : Elementwise {
  Tensor sums;  // [tokens, padded rows of the matrix]
  Epilogue epilogue;
  bool stores_quads;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int64_t outputs = epilogue.output.columns;
    const auto [token, quad] = place(divide_up(outputs, 4));
    const int first = 4 * quad;
    if (first >= outputs) {
      return;
    }
    const float* row = row_of<float>(sums, token);
    Quad values = load_quad(row + first);
    const Quad gated = epilogue.gated ? load_quad(row + (sums.columns / 2) + first) : Quad{};
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      const int column = first + index;
      if (column < outputs) {
        values[index] =
            epilogue.residual(token, column) + epilogue.apply(column, values[index], gated[index]);
        if (!stores_quads) {
          store(epilogue.output, token, column, values[index]);
        }
      }
    }
    if (stores_quads) {
      store(epilogue.output, token, first, values);
    }
  }
};

}  // namespace shardlm::gpu
