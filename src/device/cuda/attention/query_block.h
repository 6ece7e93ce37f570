// How a block of consecutive queries goes through the keys that they see.
#pragma once

#include "device/cuda/attention/attention_tile.h"

namespace shardlm::gpu {

// Each warp takes `tiles` tiles of the block's tokens.
template <int dim, int tiles>
struct QueryBlock {
  static constexpr int warps = 4;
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

  // Calls `visit` for each `count` keys of which the warp sees any, with those keys and the mask
  // for WarpTiles::score. The first page must have been requested.
  template <int count, class Pages, class Visit>
  GPU_FUNCTION void walk(const Pages& pages, Visit visit) const {
    const int position = run.position + warp_first;
    const Span first_sees = visible_from(position, window);
    const Span last_sees = visible_from(position + warp_tokens - 1, window);
    const int end_page = ((end_position() - 1) / page_keys) + 1;
    for (int page = first_page(); page < end_page; ++page) {
      const Bf16* keys = receive(pages, page, end_page);
      GPU_NO_UNROLL
      for (int first = 0; rows() > 0 && first < page_keys; first += count) {
        const int start = (page * page_keys) + first;
        const int end = start + count;
        if (start >= last_sees.end || end <= first_sees.begin) continue;
        const bool is_masked = start < last_sees.begin || end > first_sees.end;
        visit(keys + (first * Tiles::stride), is_masked, [&](int side) {
          const Span visible = visible_from(position + Tiles::row_of_side(side), window);
          return Span{visible.begin - start, visible.end - start};
        });
      }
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
