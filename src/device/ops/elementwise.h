// Products of elements, with broadcasting, and the soft cap on logits. Only CPUs have them.
#pragma once

#include "device/tensor.h"

namespace shardlm {

// Each row is so many groups of one width.
struct GroupedRows {
  Tensor tensor;
  int64_t groups = 1;

  int64_t width() const { return tensor.columns / groups; }
};

// output[row][group][column] = scale * left[row][group][column] * right[row][group][column], or
// with `accumulate` +=. A factor with one row, one group or a width of one has it for all. An
// output with one group or a width of one gets the sum over the others, so that the gradients are
// this kernel too. Each tensor is f32 or bf16, but a sum is f32.
struct Multiply {
  static constexpr const char* name = "multiply";
  GroupedRows left;
  GroupedRows right;   // none: ones
  GroupedRows output;  // it may be a factor of the same shape
  float scale = 1;
  bool accumulate = false;
};

// values = cap * tanh(values / cap)
struct SoftCap {
  static constexpr const char* name = "soft cap";
  Tensor values;
  float cap = 1;
};

struct SoftCapGradient {
  static constexpr const char* name = "soft cap gradient";
  SoftCap forward;  // after it has run
  Tensor gradient;  // narrow: the result's, which becomes the input's
};

}  // namespace shardlm
