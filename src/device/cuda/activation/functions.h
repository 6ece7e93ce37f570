// The activations, and their derivatives.
#pragma once

#include "device/cuda/common.h"
#include "device/ops/activation.h"

namespace shardlm::gpu {

struct Activated {
  float value;
  float slope;
};

GPU_FUNCTION float sigmoid(float x) {
  return 1.0F / (1.0F + expf(-x));
}

// The compiler drops the work for a slope that is not used.
GPU_FUNCTION Activated activate(Activation activation, float x) {
  constexpr float root_half = 0.70710678F;
  constexpr float root_two_over_pi = 0.79788456F;
  constexpr float cubic = 0.044715F;
  switch (activation) {
    case Activation::none:
    case Activation::clamped_silu:  // the queue refuses these three
    case Activation::sigmoid:
    case Activation::root_sigmoid:
      break;
    case Activation::relu:
      return {x < 0 ? 0.0F : x, x > 0 ? 1.0F : 0.0F};
    case Activation::gelu: {
      const float share = 0.5F * (1.0F + erff(x * root_half));
      return {x * share, share + (0.5F * root_two_over_pi * x * expf(-0.5F * x * x))};
    }
    case Activation::gelu_tanh: {
      const float bend = tanhf(root_two_over_pi * (x + (cubic * x * x * x)));
      const float share = 0.5F * (1.0F + bend);
      const float inner_slope = root_two_over_pi * (1.0F + (3.0F * cubic * x * x));
      return {x * share, share + (x * share * (1.0F - bend) * inner_slope)};
    }
    case Activation::silu: {
      const float share = sigmoid(x);
      return {x * share, share * (1.0F + (x * (1.0F - share)))};
    }
  }
  return {x, 1.0F};
}

}  // namespace shardlm::gpu
