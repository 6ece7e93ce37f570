// A warp holds one block of a row, and each lane a slice of adjacent columns.
#pragma once

#include "device/cuda/common.h"
#include "device/weight_format.h"

namespace shardlm::gpu {

constexpr int slice_columns = block_columns / warp_lanes;
using Slice = std::array<float, slice_columns>;

GPU_FUNCTION int slice_start(int block) {
  return (block * int{block_columns}) + (lane_index() * slice_columns);
}

// It needs an address that is a multiple of 16 bytes.
template <class Element>
GPU_FUNCTION Slice load_slice(const Element* source) {
  const std::array halves{load_quad(source), load_quad(source + 4)};
  Slice values{};
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    values[index] = halves[index / 4][index % 4];
  }
  return values;
}

// Past the row's end it holds `otherwise`.
template <class Element>
GPU_FUNCTION Slice read_slice(const Element* row, int first, int64_t columns, float otherwise = 0) {
  if (first + slice_columns <= columns && reinterpret_cast<uintptr_t>(row) % sizeof(Chunk) == 0) {
    return load_slice(row + first);
  }
  Slice values{};
  GPU_UNROLL
  for (int index = 0; index < slice_columns; ++index) {
    values[index] = first + index < columns ? load(row + first + index) : otherwise;
  }
  return values;
}

}  // namespace shardlm::gpu
