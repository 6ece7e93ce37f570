// The activation functions, and the training kernels that apply them.
#pragma once

#include "device/cuda/kernels/packs.h"
#include "device/training_kernels.h"

namespace shardlm::gpu {

struct Activated {
  float value;
  float slope;
};

// The compiler drops the work for a slope that is not used.
GPU_FUNCTION Activated activate(Activation activation, float x) {
  constexpr float root_half = 0.70710678F;
  constexpr float root_two_over_pi = 0.79788456F;
  constexpr float cubic = 0.044715F;
  switch (activation) {
    case Activation::none:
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
      const float share = 1.0F / (1.0F + expf(-x));
      return {x * share, share * (1.0F + (x * (1.0F - share)))};
    }
  }
  return {x, 1.0F};
}

template <class Narrow, bool gated>
struct ActivatePack {
  static constexpr int width = Narrow::width;

  Activate job;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    Pack<width> values = Narrow::read(job.input, row, column);
    Pack<width> factors{};
    if constexpr (gated) factors = Narrow::read(job.input, row, job.output.columns + column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      values[index] = activate(job.activation, values[index]).value;
      if constexpr (gated) values[index] *= factors[index];
    }
    Narrow::write(job.output, row, column, values);
  }
};

template <class Narrow, bool gated>
struct ActivateGradientPack {
  static constexpr int width = Narrow::width;

  ActivateGradient job;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    const int64_t second_column = job.output_gradient.columns + column;
    const Pack<width> gradient = Narrow::read(job.output_gradient, row, column);
    // Each half of the input turns into its own gradient.
    Pack<width> first = Narrow::read(job.input, row, column);
    Pack<width> second{};
    if constexpr (gated) second = Narrow::read(job.input, row, second_column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      const Activated activated = activate(job.activation, first[index]);
      first[index] = gradient[index] * activated.slope * (gated ? second[index] : 1.0F);
      second[index] = gradient[index] * activated.value;
    }
    Narrow::write(job.input_gradient, row, column, first);
    if constexpr (gated) Narrow::write(job.input_gradient, row, second_column, second);
  }
};

}  // namespace shardlm::gpu
