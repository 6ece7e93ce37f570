// A warp holds one block of a row, to mix and round it as device/quantization.h says.
#pragma once

#include "device/cuda/common.h"
#include "device/quantization.h"

namespace shardlm::gpu {

// The adjacent columns that a lane holds: half of a part.
constexpr int slice_columns = block_columns / warp_lanes;
using Slice = std::array<float, slice_columns>;

// Where this lane's slice lies in its block.
struct SlicePlace {
  int group = lane_index() / 8;
  int part = lane_index() / 2 % 4;  // of the group
  int half = lane_index() % 2;
};

GPU_FUNCTION int slice_start(int block) {
  return (block * int{block_columns}) + (lane_index() * slice_columns);
}

// Past the row's end it holds `otherwise`.
template <class Element>
GPU_FUNCTION Slice read_slice(const Element* row, int first, int64_t columns, float otherwise = 0) {
  Slice values{};
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    values[index] = first + index < columns ? load(row + first + index) : otherwise;
  }
  return values;
}

GPU_FUNCTION void flip_signs(Slice& values) {
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    if (flips_sign(slice_start(0) + index)) values[index] = -values[index];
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
  for (int distance = 1; distance * slice_columns < order; distance *= 2) {
    const float sign = (lane_index() & distance) != 0 ? -1.0F : 1.0F;
    GPU_UNROLL
    for (float& value : values) {
      value = (sign * value) + shuffle_xor(value, distance);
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

}  // namespace shardlm::gpu
