// Activations and gates, and their gradient.
#pragma once

#include "device/tensor.h"

namespace shardlm {

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// output = activation(input). An input of twice the output's columns is gated, as in Linear.
struct Activate {
  static constexpr const char* name = "activation";
  Tensor input;  // narrow
  Activation activation = Activation::none;
  Tensor output;  // narrow
};

struct ActivateGradient {
  static constexpr const char* name = "activation gradient";
  Tensor input;  // as Activate had it
  Activation activation = Activation::none;
  Tensor output_gradient;  // narrow
  Tensor input_gradient;   // narrow; apart from the others
};

// values *= sigmoid(gate)
struct SigmoidGate {
  static constexpr const char* name = "gate";
  Tensor gate;
  Tensor values;  // f32 or bf16
};

}  // namespace shardlm
