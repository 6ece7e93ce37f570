// Sums down columns and along vectors. Their order depends only on the sizes.
#pragma once

#include "device/cuda/kernels/packs.h"
#include "device/cuda/kernels/team.h"
#include "device/training_kernels.h"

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

// Each block sums a part, and the last to finish sums the parts.
template <int width>
struct SumSquaresKernel {
  static constexpr int max_threads = 1024;
  static constexpr int min_resident_blocks = 1;
  static constexpr int max_blocks = max_threads;

  SumSquares job;
  int blocks;
  float* parts;
  uint32_t* counter;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    // Only this sum grows with the length, so only it needs f64.
    double own = 0;
    const int64_t first = (int64_t{block_index().x} * max_threads) + thread_index();
    for (int64_t column = first * width; column < job.input.columns;
         column += int64_t{blocks} * max_threads * width) {
      const Pack<width> values = Packing<float, width>::read(job.input, 0, column);
      own += total(product(values, values));
    }
    const Team team{max_threads};
    const float part = team.sum(static_cast<float>(own), 0);
    if (thread_index() == 0) parts[block_index().x] = part;
    if (!is_last_to_arrive(counter, blocks)) return;
    const float whole = team.sum(thread_index() < blocks ? parts[thread_index()] : 0.0F, 1);
    if (thread_index() == 0) *row_of<float>(job.output, 0) = whole;
  }
};

}  // namespace shardlm::gpu
