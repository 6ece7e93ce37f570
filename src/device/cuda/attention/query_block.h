// How a block of consecutive queries goes through the keys that they see.
#pragma once

#include "device/cuda/attention/attention_tile.h"

namespace shardlm::gpu {

// Each warp takes `tiles` tiles of the block's tokens.
template <int dim, int tiles, int warps = 4>
struct QueryBlock {
  static constexpr int threads = warps * warp_lanes;
  static constexpr int warp_tokens = tiles * tile_rows;
  static constexpr int tokens = warps * warp_tokens;

  using Tiles = WarpTiles<dim, tiles>;

  Run run;
  int64_t window;
  // Within the run.
  int block_first;
  int warp_first;

  // The last tokens have the most keys, so they have the lowest indices and start first.
  GPU_FUNCTION QueryBlock(const Run& own_run, int64_t own_window, int index)
      : run(own_run),
        window(own_window),
        block_first(((run.tokens - 1) / tokens - index) * tokens),
        warp_first(std::min(block_first + (warp_index() * warp_tokens), run.tokens)) {}

  GPU_FUNCTION bool is_empty() const { return block_first < 0; }

  GPU_FUNCTION int first_page() const {
    return visible_from(run.position + block_first, window).begin / page_keys;
  }

  GPU_FUNCTION int end_position() const {
    return run.position + std::min(block_first + tokens, run.tokens);
  }

  // The warp's first token, and how many it has.
  GPU_FUNCTION int token() const { return run.first_token + warp_first; }
  GPU_FUNCTION int rows() const { return std::min(run.tokens - warp_first, int{warp_tokens}); }

  // What one of the warp's rows sees.
  GPU_FUNCTION Span visible_to(int row) const {
    return visible_from(run.position + warp_first + row, window);
  }

  // Whether one of the warp's rows does not see all the `count` keys from `start` on.
  GPU_FUNCTION bool is_masked(int start, int count) const {
    return start < visible_to(warp_tokens - 1).begin || start + count > visible_to(0).end;
  }

  // Counted from `start`.
  GPU_FUNCTION Span seen_by(int side, int start) const {
    const Span visible = visible_to(Tiles::row_of_side(side));
    return {visible.begin - start, visible.end - start};
  }

  // Calls `visit` for each `count` keys of which the warp sees any, with those keys and the mask
  // for WarpTiles::score. The first page must have been requested.
  template <int count, class Pages, class Visit>
  GPU_FUNCTION void walk(const Pages& pages, Visit visit) const {
    const Span seen{visible_to(0).begin, visible_to(warp_tokens - 1).end};
    const Span turns{first_page(), ((end_position() - 1) / page_keys) + 1};
    for (int page = turns.begin; page < turns.end; ++page) {
      const Bf16* keys = receive(pages, page, turns);
      GPU_NO_UNROLL
      for (int first = 0; rows() > 0 && first < page_keys; first += count) {
        const int start = (page * page_keys) + first;
        if (start >= seen.end || start + count <= seen.begin) continue;
        visit(keys + (first * Tiles::stride), is_masked(start, count),
              [&](int side) { return seen_by(side, start); });
      }
    }
  }

  // Writes a head's output. `weight` is that of this lane's keys.
  GPU_FUNCTION void write(const Heads<Bf16>& heads, int head,
                          const typename Tiles::template Fragments<dim>& sums,
                          const std::array<float, Tiles::sides>& weight, bool stores_pairs) const {
    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      const float factor = 1.0F / warp_sum<4>(weight[side]);
      const int row = Tiles::row_of_side(side);
      if (row >= rows()) continue;
      Bf16* output = row_of<Bf16>(heads.attention.output, token() + row);
      Tiles::write(sums, side, factor, output + (head * heads.head_dim()), heads.head_dim(),
                   stores_pairs);
    }
  }

  template <class Pages>
  GPU_FUNCTION void attend(QueryTiles<dim, tiles>& state, const Pages& pages, float scale) const {
    // As many as leave room for their scores in the registers.
    constexpr int count = dim * tiles > 128 ? page_keys / 2 : page_keys;
    walk<count>(pages, [&](const Bf16* keys, bool is_masked, auto seen_by) {
      state.template attend<count>(keys, scale, is_masked, seen_by);
    });
  }
};

}  // namespace shardlm::gpu
