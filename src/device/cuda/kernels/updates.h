// The optimizers' steps. Each multiply-add is spelled out, as the compiler might fuse them
// differently for each width, and an element's result would then depend on its shard's alignment.
#pragma once

#include "device/cuda/kernels/packs.h"
#include "device/training_kernels.h"

namespace shardlm::gpu {

// Some weights after their decoupled decay, and their gradient as the optimizer takes it.
template <int width>
struct UpdatedWeights {
  using Wide = Packing<float, width>;

  Pack<width> weights;
  Pack<width> gradient;

  GPU_FUNCTION UpdatedWeights(const Update& update, int64_t column)
      : weights(Wide::read(update.weights, 0, column)),
        gradient(Wide::read(update.gradient, 0, column)) {
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      gradient[index] =
          fmaf(update.coupled_decay, weights[index], gradient[index] * update.gradient_scale);
      weights[index] *= fmaf(-update.learning_rate, update.decoupled_decay, 1.0F);
    }
  }

  GPU_FUNCTION void write(const Update& update, int64_t column) const {
    Wide::write(update.weights, 0, column, weights);
    if (update.rounded.data != nullptr) {
      Packing<Bf16, width>::write(update.rounded, 0, column, weights);
    }
  }
};

// A running mean.
struct Moment {
  float kept;
  float taken;

  static Moment of(double beta) { return {static_cast<float>(beta), static_cast<float>(1 - beta)}; }

  GPU_FUNCTION float after(float mean, float value) const {
    return fmaf(kept, mean, taken * value);
  }
};

template <int pack_width>
struct AdamPack {
  static constexpr int width = pack_width;
  using Wide = Packing<float, width>;

  AdamUpdate job;
  Moment first_moment = Moment::of(job.beta1);
  Moment second_moment = Moment::of(job.beta2);
  float step_size = job.update.learning_rate / job.first_correction;
  float root_factor = 1.0F / std::sqrt(job.second_correction);

  GPU_FUNCTION void operator()(int64_t /*row*/, int64_t column) const {
    Pack<width> first = Wide::read(job.first, 0, column);
    Pack<width> second = Wide::read(job.second, 0, column);
    UpdatedWeights<width> own(job.update, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      const float gradient = own.gradient[index];
      first[index] = first_moment.after(first[index], gradient);
      second[index] = second_moment.after(second[index], gradient * gradient);
      const float spread = fmaf(sqrtf(second[index]), root_factor, job.epsilon);
      own.weights[index] = fmaf(-step_size, first[index] / spread, own.weights[index]);
    }
    Wide::write(job.first, 0, column, first);
    Wide::write(job.second, 0, column, second);
    own.write(job.update, column);
  }
};

template <int pack_width>
struct SgdPack {
  static constexpr int width = pack_width;
  using Wide = Packing<float, width>;

  SgdUpdate job;

  GPU_FUNCTION void operator()(int64_t /*row*/, int64_t column) const {
    const bool has_velocity = job.velocity.data != nullptr;
    Pack<width> velocity = has_velocity ? Wide::read(job.velocity, 0, column) : Pack<width>{};
    UpdatedWeights<width> own(job.update, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      velocity[index] = fmaf(job.momentum, velocity[index], own.gradient[index]);
      own.weights[index] = fmaf(-job.update.learning_rate, velocity[index], own.weights[index]);
    }
    if (has_velocity) Wide::write(job.velocity, 0, column, velocity);
    own.write(job.update, column);
  }
};

}  // namespace shardlm::gpu
