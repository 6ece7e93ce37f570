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

// The sum of some threads' counts, and the part of it that is from threads before this one.
struct Counted {
  int before;
  int total;
};

GPU_FUNCTION Counted count_in_warp(int count) {
  Counted counted{0, count};
  GPU_UNROLL
  for (int mask = 1; mask < warp_lanes; mask *= 2) {
    const auto other = static_cast<int>(bits_of(shuffle_xor(float_from_bits(counted.total), mask)));
    counted = {counted.before + ((lane_index() & mask) != 0 ? other : 0), counted.total + other};
  }
  return counted;
}

// It takes its `round` and its shared memory as a Team of the whole block does.
GPU_FUNCTION Counted count_in_block(int count, int round) {
  const Counted own = count_in_warp(count);
  int* by_warp = static_cast<int*>(shared_memory()) + (round * warp_lanes);
  if (lane_index() == 0) by_warp[warp_index()] = own.total;
  sync_block();
  Counted counted{own.before, 0};
  for (int warp = 0; warp < block_threads() / warp_lanes; ++warp) {
    counted.before += warp < warp_index() ? by_warp[warp] : 0;
    counted.total += by_warp[warp];
  }
  return counted;
}

// A power of two that leaves each thread about `own_columns`.
inline int threads_for(int64_t columns, int64_t own_columns, int most) {
  const auto wanted = static_cast<uint64_t>(divide_up(columns, own_columns));
  return static_cast<int>(std::clamp<uint64_t>(std::bit_ceil(wanted), warp_lanes, most));
}

inline Grid team_grid(int64_t blocks, int threads) {
  return {.x = blocks, .threads = threads, .shared_bytes = Team::shared_bytes};
}

}  // namespace shardlm::gpu
