// Turns the heads of training's queries and keys.
#pragma once

#include "device/cuda/kernels/packs.h"
#include "device/training_kernels.h"

namespace shardlm::gpu {

// Its columns count the pairs of all heads.
template <class Narrow>
struct RotatePack {
  static constexpr int width = Narrow::width;
  using Angles = Packing<float, width>;

  Rotate job;

  GPU_FUNCTION void operator()(int64_t token, int64_t column) const {
    const auto pairs = static_cast<int>(job.rotation.columns / 2);
    const int pair = static_cast<int>(column) % pairs;
    const int64_t first_column = (static_cast<int>(column) / pairs * job.head_dim) + pair;
    const Pack<width> cosines = Angles::read(job.rotation, token, pair);
    const Pack<width> sines = Angles::read(job.rotation, token, pairs + pair);
    Pack<width> first = Narrow::read(job.heads, token, first_column);
    Pack<width> second = Narrow::read(job.heads, token, first_column + pairs);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      const float sine = job.reverse ? -sines[index] : sines[index];
      const float turned = (first[index] * cosines[index]) - (second[index] * sine);
      second[index] = (second[index] * cosines[index]) + (first[index] * sine);
      first[index] = turned;
    }
    Narrow::write(job.heads, token, first_column, first);
    Narrow::write(job.heads, token, first_column + pairs, second);
  }
};

}  // namespace shardlm::gpu
