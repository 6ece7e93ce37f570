// Activations and gates, and their gradient.
#pragma once

#include "device/tensor.h"

namespace shardlm {

// clamped_silu is gpt-oss's, and only CPUs have it. It is x * sigmoid(clamped_steepness * x) of an
// x that is cut off above at clamp_limit. The values that it gates are held to that limit on both
// sides, and then raised by one. Only CPUs have the last two, too. root_sigmoid is
// sigmoid(sign(x) * sqrt(max(|x|, root_floor))).
enum class Activation { none, relu, gelu, gelu_tanh, silu, clamped_silu, sigmoid, root_sigmoid };

constexpr float clamp_limit = 7;
constexpr float clamped_steepness = 1.702F;
constexpr float root_floor = 1e-6F;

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

// output = values * sigmoid(gate). Each is f32 or bf16.
struct SigmoidGate {
  static constexpr const char* name = "gate";
  Tensor gate;
  Tensor values;
  Tensor output;  // it may be the values
};

struct SigmoidGateGradient {
  static constexpr const char* name = "gate gradient";
  Tensor gate;
  Tensor values;
  Tensor output_gradient;
  Tensor gate_gradient;
  Tensor value_gradient;
};

}  // namespace shardlm
