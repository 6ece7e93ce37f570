// Attention in f32, without tensor cores.
#pragma once

#include "device/cuda/attention/heads.h"
#include "device/cuda/attention/key_split.h"
#include "device/cuda/common.h"

namespace shardlm::gpu {

// The grid is tokens x query heads x KeySplit. A warp takes 32 keys at a time: each lane scores
// one key, and then each sums some columns of the values.
struct PlainAttentionKernel {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;

  Heads<float> heads;
  Tensor queries;  // from PrepareHeadsKernel
  KeySplit split;

  // A weight for each thread, then a partial result for each warp.
  static constexpr int64_t shared_bytes(int width) {
    return (max_threads + (warps * partial_floats(width))) * int64_t{sizeof(float)};
  }

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int token = block_index().x;
    const int head = block_index().y;
    const Run run = heads.run_of(token);
    const Span visible =
        visible_from(run.position + token - run.first_token, heads.attention.window);
    const KeyShare share = split.share_of(visible);
    if (share.pages.begin == share.pages.end) {
      return;
    }

    const float* query = row_of<float>(queries, token) + (int64_t{head} * heads.width);
    const int end = std::min(share.pages.end * page_keys, visible.end);
    State state;
    for (int first = (share.pages.begin * page_keys) + (warp_index() * warp_lanes); first < end;
         first += max_threads) {
      const float* keys = heads.keys_of(run, first / page_keys, heads.kv_head_of(head)) +
                          (first % page_keys * heads.width);
      attend(state, query, keys,
             {std::max(visible.begin - first, 0), std::min(end - first, int{warp_lanes})});
    }

    float* by_warp = static_cast<float*>(shared_memory()) + max_threads;
    write(state, by_warp + (warp_index() * partial_floats(heads.width)));
    sync_block();
    split.finish<warps>(heads, by_warp, token, {head, head + 1},
                        (token * heads.query_heads()) + head, share.busy_blocks);
  }

 private:
  static constexpr int lane_quads = max_gpu_head_dim / 4 / warp_lanes;

  struct State {
    std::array<Quad, lane_quads> sums{};
    float max = -infinity;
    float weight = 0;  // of this lane's keys
  };

  static GPU_FUNCTION int column_of(int quad) { return 4 * ((quad * warp_lanes) + lane_index()); }

  GPU_FUNCTION float score(const float* query, const float* key) const {
    Quad sums{};
    for (int first = 0; first < heads.width; first += 16) {
      GPU_UNROLL
      for (int offset = 0; offset < 16; offset += 4) {
        const Quad left = load_quad(query + first + offset);
        const Quad right = load_quad(key + first + offset);
        GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          sums[index] += left[index] * right[index];
        }
      }
    }
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) * heads.attention.scale * log2_e;
  }

  // Takes in the rows `seen` of the 32 at `keys`.
  GPU_FUNCTION void attend(State& state, const float* query, const float* keys, Span seen) const {
    const int lane = lane_index();
    const bool is_seen = seen.begin <= lane && lane < seen.end;
    const float own_score = is_seen ? score(query, keys + (lane * heads.width)) : -infinity;
    const float max = fmaxf(state.max, warp_max(own_score));
    const float decay = power_of_two(state.max - shift_for(max));
    const float own_weight = power_of_two(own_score - shift_for(max));
    state.max = max;
    state.weight = (state.weight * decay) + own_weight;

    float* weights = static_cast<float*>(shared_memory()) + (thread_index() - lane);
    weights[lane] = own_weight;
    sync_warp();
    GPU_UNROLL
    for (int quad = 0; quad < lane_quads; ++quad) {
      if (column_of(quad) < heads.width) {
        const float* values = keys + heads.page_elements() + column_of(quad);
        add_values(state.sums[quad], decay, values, weights, seen);
      }
    }
    sync_warp();
  }

  GPU_FUNCTION void add_values(Quad& sums, float decay, const float* values, const float* weights,
                               Span seen) const {
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      sums[index] *= decay;
    }
    for (int key = seen.begin; key < seen.end; ++key) {
      const Quad value = load_quad(values + (key * heads.width));
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        sums[index] += weights[key] * value[index];
      }
    }
  }

  GPU_FUNCTION void write(const State& state, float* partial) const {
    const float weight = warp_sum(state.weight);
    GPU_UNROLL
    for (int quad = 0; quad < lane_quads; ++quad) {
      if (column_of(quad) < heads.width) {
        store(partial + column_of(quad), state.sums[quad]);
      }
    }
    if (lane_index() == 0) {
      partial[heads.width] = state.max;
      partial[heads.width + 1] = weight;
    }
  }
};

}  // namespace shardlm::gpu
