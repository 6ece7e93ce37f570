// RMS norm and layer norm: as a part of other kernels, alone, and their gradient.
#pragma once

#include "device/tensor.h"

namespace shardlm {

enum class NormKind { none, rms, layer };

struct Norm {
  NormKind kind = NormKind::none;
  float epsilon = 0;
  Tensor weight;  // [1, width]
  Tensor bias;    // [1, width] or none
  // Added to the weight, in f32. Only Normalize and its gradient take one.
  float weight_offset = 0;
  // Of a norm with no weight, which only those two take, on CPUs.
  int64_t plain_width = 0;

  int64_t width() const { return weight.empty() ? plain_width : weight.columns; }
};

// A row may hold several groups of the norm's width, such as heads. Each is normalized alone.
struct Normalize {
  static constexpr const char* name = "norm";
  Tensor input;   // f32 or narrow
  Norm norm;      // rms or layer, with a narrow weight and bias
  Tensor output;  // narrow; it may be the input
};

// There is at least one row.
struct NormalizeGradient {
  static constexpr const char* name = "norm gradient";
  Tensor input;  // as Normalize had it
  Norm norm;
  Tensor output_gradient;  // narrow
  // In the input's dtype. It may be `output_gradient` itself, unless it is added to.
  Tensor input_gradient;
  bool accumulate_input = false;
  // Summed over rows and groups. Each is [1, width], or none if it is not wanted. In f64, they
  // are on the grid of device/grid.h, with a term for each row and group.
  Tensor weight_gradient;
  Tensor bias_gradient;
  bool accumulate_weights = false;
};

}  // namespace shardlm
