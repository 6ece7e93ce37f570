// Sums down columns, in an order that depends only on the sizes.
#pragma once

#include "device/cuda/packs.h"
#include "device/ops/rows.h"

namespace shardlm::gpu {

// The grid is groups of 32 columns x output rows. Each output row gets the sums of its own part of
// the input's rows.
template <class Element>
struct ColumnSumsKernel {
  static constexpr int warps = 8;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int64_t shared_bytes = max_threads * sizeof(float);

  ColumnSums job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int part = block_index().y;
    const int column = (block_index().x * warp_lanes) + lane_index();
    const int64_t rows = column < job.input.columns ? job.input.rows : 0;
    float sum = 0;
    for (int64_t row = (part * warps) + warp_index(); row < rows; row += job.output.rows * warps) {
      sum += load(row_of<Element>(job.input, row) + column);
    }
    auto* by_thread = static_cast<float*>(shared_memory());
    by_thread[thread_index()] = sum;
    sync_block();
    if (warp_index() > 0 || rows == 0) return;
    GPU_UNROLL
    for (int warp = 1; warp < warps; ++warp) {
      sum += by_thread[(warp * warp_lanes) + lane_index()];
    }
    Packing<float, 1>::merge(job.output, part, column, {{sum}}, job.accumulate);
  }
};

inline void launch_column_sums(Stream& stream, const ColumnSums& sums) {
  with_element(sums.input.dtype, [&]<class Element>(Element) {
    using Kernel = ColumnSumsKernel<Element>;
    launch(stream,
           {.x = divide_up(sums.output.columns, warp_lanes),
            .y = sums.output.rows,
            .threads = Kernel::max_threads,
            .shared_bytes = Kernel::shared_bytes},
           Kernel{sums});
  });
}

// Many rows are first summed in parts, to fill the GPU.
inline int64_t parts_of(int64_t rows) {
  return std::min<int64_t>(divide_up(rows, 64), 64);
}

inline int64_t sums_bytes(int64_t rows, int64_t columns) {
  return round_up(rows * columns * size_of(DType::f32), 256);
}

// `scratch` has room for the parts' sums.
inline void sum_columns(Stream& stream, ColumnSums sums, std::byte* scratch) {
  const int64_t count = parts_of(sums.input.rows);
  if (count > 1) {
    const Tensor parts = Tensor::dense(scratch, DType::f32, count, sums.output.columns);
    launch_column_sums(stream, {sums.input, false, parts});
    sums.input = parts;
  }
  launch_column_sums(stream, sums);
}

}  // namespace shardlm::gpu
