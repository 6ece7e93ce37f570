// Sums and maxima over several warps.
#pragma once

#include <algorithm>
#include <bit>

#include "device/cuda/common.h"

namespace shardlm::gpu {

// The warps of a block that share a row: a power of two of them. Every thread of the block makes
// the same calls. Those alternate between the `round`s 0 and 1, which have shared memory of their
// own, so that one barrier a call is enough.
struct Team {
  static constexpr int64_t shared_bytes = sizeof(float) * 2 * warp_lanes;

  int threads;

  GPU_FUNCTION int member() const { return thread_index() & (threads - 1); }

  GPU_FUNCTION float sum(float value, int round) const {
    return warp_sum(share(warp_sum(value), round, 0));
  }

  GPU_FUNCTION float max(float value, int round) const {
    return warp_max(share(warp_max(value), round, -infinity));
  }

 private:
  // Gives lane w the value of the team's warp w, if there is one.
  GPU_FUNCTION float share(float value, int round, float otherwise) const {
    float* by_warp = static_cast<float*>(shared_memory()) + (round * warp_lanes);
    if (lane_index() == 0) by_warp[warp_index()] = value;
    sync_block();
    const int first_warp = (thread_index() - member()) / warp_lanes;
    return lane_index() < threads / warp_lanes ? by_warp[first_warp + lane_index()] : otherwise;
  }
};

// A power of two that leaves each thread about `own_columns`.
inline int threads_for(int64_t columns, int64_t own_columns, int most) {
  const auto wanted = static_cast<uint64_t>(divide_up(columns, own_columns));
  return static_cast<int>(std::clamp<uint64_t>(std::bit_ceil(wanted), warp_lanes, most));
}

inline Grid team_grid(int64_t blocks, int threads) {
  return {.x = blocks, .threads = threads, .shared_bytes = Team::shared_bytes};
}

}  // namespace shardlm::gpu
