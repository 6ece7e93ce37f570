// A warp's queue of weights on their way from memory into shared memory.
#pragma once

#include "device/cuda/common.h"

namespace shardlm::gpu {

// It is always full: each of its `depth` slots is requested first, and again after it is received.
template <int piece_bytes>
class PieceRing {
 public:
  GPU_FUNCTION PieceRing(std::byte* memory, int depth)
      : memory_(memory + (warp_index() * depth * piece_bytes)), depth_(depth) {}

  // `start_copies` is given the slot, and may leave it empty.
  template <class StartCopies>
  GPU_FUNCTION void request(StartCopies start_copies) {
    sync_warp();
    start_copies(memory_ + (slot_ * piece_bytes));
    end_copy_group();
    slot_ = slot_ + 1 == depth_ ? 0 : slot_ + 1;
  }

  // The oldest piece, whose slot the next request takes.
  GPU_FUNCTION std::byte* receive() const {
    finish_copy_groups(depth_ - 1);
    sync_warp();
    return memory_ + (slot_ * piece_bytes);
  }

 private:
  std::byte* memory_;
  int depth_;
  int slot_ = 0;
};

// A warp starts to copy up to `most_bytes` that lie together. All are multiples of 16.
template <int most_bytes>
GPU_FUNCTION void start_warp_copy(std::byte* target, const std::byte* source, int bytes) {
  constexpr int chunk_bytes = sizeof(Chunk);
  GPU_UNROLL
  for (int first = 0; first < most_bytes; first += warp_lanes * chunk_bytes) {
    const int offset = first + (lane_index() * chunk_bytes);
    if (offset < bytes) start_copy(target + offset, source + offset, true);
  }
}

}  // namespace shardlm::gpu
