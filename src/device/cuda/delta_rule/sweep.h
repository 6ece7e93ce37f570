// Takes tokens past a Band, by way of shared memory.
#pragma once

#include "device/cuda/delta_rule/band.h"

namespace shardlm::gpu {

// A token has some vectors with a value for each of the band's rows, some with one for each of its
// columns, and a Quad of controls. These point to token 0's.
template <int width, int downs, int acrosses>
struct Sweep {
  // Shared memory has two batches of tokens: one in use, and one on its way.
  static constexpr int batch_tokens = 2048 / width;
  static constexpr int token_floats = (downs * width) + (acrosses * BandShape::columns) + 4;
  static constexpr int64_t shared_bytes = sizeof(float) * 2 * batch_tokens * token_floats;

  std::array<const float*, downs> down;
  std::array<const float*, acrosses> across;
  const float* controls;
  // From one token to the next. It may be negative.
  int64_t stride;

  // What a lane needs of a token in shared memory.
  struct Token {
    const float* data;

    GPU_FUNCTION auto down(int index) const {
      return Band<width>::own_elements(data + (index * width));
    }
    GPU_FUNCTION Two across(int index) const {
      return two_at((downs * width) + (index * BandShape::columns) + BandShape::own_column());
    }
    GPU_FUNCTION float kept() const { return two_at(token_floats - 4)[0]; }
    GPU_FUNCTION float strength() const { return two_at(token_floats - 4)[1]; }

    GPU_FUNCTION Two two_at(int offset) const {
      return *reinterpret_cast<const Two*>(data + offset);
    }
  };

  // Calls `take` with each of those tokens, and `emit` with its number and what that returned.
  template <class Take, class Emit>
  GPU_FUNCTION void run(int first, int end, Take take, Emit emit) const {
    if (first >= end) return;
    request(first, end, 0);
    GPU_NO_UNROLL
    for (int turn = 0; first < end; first += batch_tokens, turn ^= 1) {
      finish_copies();
      sync_block();
      request(first + batch_tokens, end, turn ^ 1);
      const float* data = batch(turn);
      const int stop = std::min(first + batch_tokens, end);
      int token = first;
      // Four together, so that one token's last sums overlap the next one's first.
      GPU_NO_UNROLL
      for (; token + 4 <= stop; token += 4, data += 4 * token_floats) {
        std::array<decltype(take(Token{})), 4> results;
        GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          results[index] = take(Token{data + (index * token_floats)});
        }
        GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          if (BandShape::is_writer()) emit(token + index, results[index]);
        }
      }
      GPU_NO_UNROLL
      for (; token < stop; ++token, data += token_floats) {
        const auto result = take(Token{data});
        if (BandShape::is_writer()) emit(token, result);
      }
    }
    sync_block();
  }

 private:
  static GPU_FUNCTION float* batch(int turn) {
    return static_cast<float*>(shared_memory()) + (turn * batch_tokens * token_floats);
  }

  // A warp copies a token.
  GPU_FUNCTION void request(int first, int end, int turn) const {
    const int own = 4 * lane_index();
    // What follows the first vectors takes less than a chunk for each lane.
    const float* rest = controls;
    GPU_UNROLL
    for (int index = 0; index < acrosses; ++index) {
      if (own / BandShape::columns == index) rest = across[index] + (own % BandShape::columns);
    }
    const int count = std::min(int{batch_tokens}, end - first);
    GPU_NO_UNROLL
    for (int token = warp_index(); token < count; token += BandShape::threads / warp_lanes) {
      const int64_t offset = (first + token) * stride;
      float* target = batch(turn) + (token * token_floats) + own;
      GPU_UNROLL
      for (int index = 0; index < downs * width; index += 4 * warp_lanes) {
        start_copy(target + index, down[index / width] + offset + (index % width) + own, true);
      }
      if (own <= acrosses * BandShape::columns) {
        start_copy(target + (downs * width), rest + offset, true);
      }
    }
  }
};

}  // namespace shardlm::gpu
