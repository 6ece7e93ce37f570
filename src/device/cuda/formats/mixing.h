// A warp holds one block of a row, to mix and round it as device/quantization.h says.
#pragma once

#include "device/cuda/slices.h"
#include "device/quantization.h"

namespace shardlm::gpu {

// Where this lane's slice, which is half of a part, lies in its block.
struct SlicePlace {
  int group = lane_index() / 8;
  int part = lane_index() / 2 % 4;  // of the group
  int half = lane_index() % 2;
};

GPU_FUNCTION void flip_signs(Slice& values) {
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    values[index] *= flips_sign(slice_start(0) + index) ? -1.0F : 1.0F;
  }
}

// Multiplies each `order` columns by the Hadamard matrix.
GPU_FUNCTION void transform(Slice& values, int order) {
  GPU_UNROLL
  for (int distance = 1; distance < slice_columns; distance *= 2) {
    GPU_UNROLL
    for (int index = 0; index < slice_columns; ++index) {
      if ((index & distance) != 0) continue;
      const float difference = values[index] - values[index | distance];
      values[index] += values[index | distance];
      values[index | distance] = difference;
    }
  }
  GPU_UNROLL
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    // Past the order, a value adds nothing to itself. That needs no branch.
    const bool is_mixed = distance * slice_columns < std::max(order, int{group_columns});
    const float sign = (lane_index() & distance) != 0 ? -1.0F : 1.0F;
    GPU_UNROLL
    for (float& value : values) {
      value = fmaf(is_mixed ? sign : 0.0F, value, shuffle_xor(value, is_mixed ? distance : 0));
    }
  }
}

// Returns the block's largest magnitude. They are compared as bits, so that NaN wins.
GPU_FUNCTION float mix(Slice& values, int order) {
  flip_signs(values);
  transform(values, order);
  uint32_t largest = 0;
  GPU_UNROLL
  for (const float value : values) {
    largest = std::max(largest, bits_of(value) & 0x7FFFFFFFU);
  }
  return float_from_bits(warp_max_bits(largest));
}

// NaN gives `least`.
GPU_FUNCTION float nearest_within(float value, int least, int most) {
  return rintf(fminf(fmaxf(value, static_cast<float>(least)), static_cast<float>(most)));
}

// A slice as two words of four bytes.
using SliceBytes = std::array<uint32_t, 2>;

// Each byte is `zero` plus the nearest integer to a value times `factor`.
GPU_FUNCTION SliceBytes round_to_bytes(const Slice& values, float factor, int least, int most,
                                       int zero) {
  SliceBytes words{};
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    const int code = zero + static_cast<int>(nearest_within(values[index] * factor, least, most));
    words[index / 4] |= (static_cast<uint32_t>(code) & 0xFFU) << (index % 4 * 8);
  }
  return words;
}

// An input's levels, on a step that no value is more than 127 times of.
GPU_FUNCTION SliceBytes round_to_steps(const Slice& values, float step) {
  // Adding this leaves the nearest integer in the lowest bits.
  constexpr float rounder = 0x1.8p23F;
  const float factor = inverse_of(step);
  SliceBytes words{};
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    words[index / 4] |= (bits_of(fmaf(values[index], factor, rounder)) & 0xFFU) << (index % 4 * 8);
  }
  return words;
}

}  // namespace shardlm::gpu
