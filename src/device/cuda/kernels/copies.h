// The training kernels that copy, clear and scatter rows.
#pragma once

#include "device/cuda/kernels/packs.h"
#include "device/training_kernels.h"

namespace shardlm::gpu {

// A GatherRows between any two dtypes, times a scale. With no indices, each row comes from its own.
template <class Source, class Target>
struct CopyRows {
  static constexpr int width = Source::width;

  GatherRows copy;
  float scale;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    const int64_t from = copy.indices.data == nullptr ? row : row_of<int32_t>(copy.indices, 0)[row];
    Pack<width> values = Source::read(copy.table, from, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      values[index] *= scale;
    }
    Target::merge(copy.output, row, column, values, copy.accumulate);
  }
};

template <class Target>
struct WriteZeros {
  static constexpr int width = Target::width;

  Tensor output;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    Target::write(output, row, column, {});
  }
};

// The grid is input rows x groups of columns, with a warp in each block. Of the rows that share an
// index, the first adds them all in order, and the others do nothing.
struct ScatterRowsKernel {
  static constexpr int max_threads = warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int lane_columns = 16;
  static constexpr int block_columns = lane_columns * warp_lanes;

  ScatterRows scatter;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int32_t index = row_of<int32_t>(scatter.indices, 0)[block_index().x];
    // Each lane searches every 32nd row.
    int own_next = next_row_with(index, lane_index());
    int row = warp_min(own_next);
    if (row != block_index().x) return;

    float* target = row_of<float>(scatter.table, index);
    std::array<float, lane_columns> sums{};
    for_each_column([&](int slot, int column) { sums[slot] = target[column]; });
    while (row < scatter.input.rows) {
      const float* source = row_of<float>(scatter.input, row);
      for_each_column([&](int slot, int column) { sums[slot] += source[column]; });
      if (own_next == row) own_next = next_row_with(index, row + warp_lanes);
      row = warp_min(own_next);
    }
    for_each_column([&](int slot, int column) { target[column] = sums[slot]; });
  }

 private:
  static GPU_FUNCTION int warp_min(int value) {
    return static_cast<int>(~warp_max_bits(~static_cast<uint32_t>(value)));
  }

  GPU_FUNCTION int next_row_with(int32_t index, int row) const {
    while (row < scatter.input.rows && row_of<int32_t>(scatter.indices, 0)[row] != index) {
      row += warp_lanes;
    }
    return row;
  }

  template <class Visit>
  GPU_FUNCTION void for_each_column(Visit visit) const {
    GPU_UNROLL
    for (int slot = 0; slot < lane_columns; ++slot) {
      const int column = (block_index().y * block_columns) + (slot * warp_lanes) + lane_index();
      if (column < scatter.input.columns) visit(slot, column);
    }
  }
};

}  // namespace shardlm::gpu
