// Views of tensors, conversions and warp reductions that the kernels share.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "device/cuda/primitives.h"
#include "device/tensor.h"

namespace shardlm::gpu {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float log2_e = 1.44269504F;

GPU_FUNCTION int lane_index() {
  return thread_index() & (warp_lanes - 1);
}

GPU_FUNCTION int warp_index() {
  return thread_index() / warp_lanes;
}

// How a kernel with nothing to fetch ahead begins.
GPU_FUNCTION void begin_kernel() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

// Over each aligned group of `lanes` lanes. All of them get the same bits.
template <int lanes = warp_lanes>
GPU_FUNCTION float warp_sum(float value) {
  GPU_UNROLL
  for (int mask = lanes / 2; mask > 0; mask /= 2) {
    value += shuffle_xor(value, mask);
  }
  return value;
}

template <int lanes = warp_lanes>
GPU_FUNCTION float warp_max(float value) {
  GPU_UNROLL
  for (int mask = lanes / 2; mask > 0; mask /= 2) {
    value = fmaxf(value, shuffle_xor(value, mask));
  }
  return value;
}

// What a softmax subtracts from its scores. Scores that are all -infinity get weights of zero.
GPU_FUNCTION float shift_for(float max) {
  return max == -infinity ? 0.0F : max;
}

GPU_FUNCTION float load(const float* source) {
  return *source;
}

GPU_FUNCTION float load(const Bf16* source) {
  return float_from_bits(uint32_t{source->bits} << 16);
}

GPU_FUNCTION void store(float* target, float value) {
  *target = value;
}

GPU_FUNCTION void store(Bf16* target, float value) {
  target->bits = static_cast<uint16_t>(bf16_pair(value, 0));
}

// The two bf16 values in a word.
GPU_FUNCTION float first_of(uint32_t pair) {
  return float_from_bits(pair << 16);
}

GPU_FUNCTION float second_of(uint32_t pair) {
  return float_from_bits(pair & 0xFFFF0000U);
}

// These four need an address that is a multiple of four elements.
GPU_FUNCTION Quad load_quad(const float* source) {
  return *reinterpret_cast<const Quad*>(source);
}

GPU_FUNCTION Quad load_quad(const Bf16* source) {
  const auto pairs = *reinterpret_cast<const Vector<uint32_t, 2>*>(source);
  return {{first_of(pairs[0]), second_of(pairs[0]), first_of(pairs[1]), second_of(pairs[1])}};
}

GPU_FUNCTION void store(float* target, const Quad& values) {
  *reinterpret_cast<Quad*>(target) = values;
}

GPU_FUNCTION void store(Bf16* target, const Quad& values) {
  *reinterpret_cast<Vector<uint32_t, 2>*>(target) = {
      {bf16_pair(values[0], values[1]), bf16_pair(values[2], values[3])}};
}

template <class Element>
GPU_FUNCTION Element* row_of(const Tensor& tensor, int64_t row) {
  return reinterpret_cast<Element*>(tensor.data) + (row * tensor.stride);
}

// An element of a tensor in any floating-point dtype.
GPU_FUNCTION float load(const Tensor& tensor, int64_t row, int64_t column) {
  if (tensor.dtype == DType::f32) {
    return row_of<float>(tensor, row)[column];
  }
  if (tensor.dtype == DType::f16) {
    return widen_f16(row_of<uint16_t>(tensor, row)[column]);
  }
  return load(row_of<Bf16>(tensor, row) + column);
}

// Stores a float or a Quad in an f32 or bf16 tensor.
template <class Value>
GPU_FUNCTION void store(const Tensor& tensor, int64_t row, int64_t column, const Value& value) {
  if (tensor.dtype == DType::f32) {
    store(row_of<float>(tensor, row) + column, value);
  } else {
    store(row_of<Bf16>(tensor, row) + column, value);
  }
}

// Whether every row starts and ends on a multiple of `bytes`. True of "none".
inline bool is_aligned(const Tensor& tensor, int64_t bytes) {
  const bool starts_aligned = reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0;
  return starts_aligned && tensor.row_bytes() % bytes == 0 && tensor.stride_bytes() % bytes == 0;
}

inline bool holds_quads(const Tensor& tensor) {
  return is_aligned(tensor, 4 * size_of(tensor.dtype));
}

// For kernels with a thread for each item of each row.
struct Elementwise {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 1;

  static Grid grid(int64_t rows, int64_t items) {
    return {.x = rows * divide_up(items, max_threads), .threads = max_threads};
  }

  struct Place {
    int row;
    int item;  // may be past the row's end
  };

  static GPU_FUNCTION Place place(int64_t items) {
    const auto blocks_per_row = static_cast<int>(divide_up(items, max_threads));
    const int block = block_index().x;
    return {block / blocks_per_row, (block % blocks_per_row * max_threads) + thread_index()};
  }
};

}  // namespace shardlm::gpu
