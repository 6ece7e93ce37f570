// Moves the ranks' shares of a tensor to and from the dense buffer that NCCL works on.
#pragma once

#include "device/cuda/kernels/common.h"

namespace shardlm::gpu {

// One kernel moves several shares, whose bounds travel in its arguments. The grid's y axis runs
// over them. Unit is an integer as wide as the tensor's elements.
template <class Unit>
struct MoveSharesKernel : Elementwise {
  static constexpr int max_shares = 16;

  Tensor tensor;
  std::array<int, max_shares + 1> bounds;
  // For each share a slot of [tensor rows, widest share].
  Tensor slots;
  int64_t slot_elements;
  bool packs;
  // Packing subtracts the time from it and unpacking adds it. May be null.
  int64_t* spent_ns;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int share = block_index().y;
    const auto [row, column] = place(slots.columns);
    if (spent_ns != nullptr && share == 0 && row == 0 && column == 0) {
      *spent_ns += packs ? -clock_ns() : clock_ns();
    }
    if (column >= bounds[share + 1] - bounds[share]) return;
    Unit& in_tensor = row_of<Unit>(tensor, row)[bounds[share] + column];
    Unit& in_slot = row_of<Unit>(slots, row)[(share * slot_elements) + column];
    if (packs) {
      in_slot = in_tensor;
    } else {
      in_tensor = in_slot;
    }
  }
};

// Adds the time to a total, or subtracts it.
struct ClockKernel {
  static constexpr int max_threads = warp_lanes;
  static constexpr int min_resident_blocks = 1;

  int64_t* spent_ns;
  int sign;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    if (thread_index() == 0) *spent_ns += sign * clock_ns();
  }
};

}  // namespace shardlm::gpu
