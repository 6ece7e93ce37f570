// Attention for runs of many tokens, on tensor cores, without ever storing the scores.
#pragma once

#include "device/cuda/kernels/attention_tile.h"

namespace shardlm::gpu {

// The grid is query heads x runs x blocks of tokens. Each warp takes `tiles` tiles of the tokens.
template <int dim, int tiles>
struct PromptAttentionKernel {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int warp_tokens = tiles * tile_queries;
  static constexpr int block_tokens = warps * warp_tokens;

  using Pages = PageStream<dim, max_threads>;
  using Tiles = QueryTiles<dim, tiles>;

  Heads<Bf16> heads;
  Tensor queries;  // from PrepareHeadsKernel
  bool stores_pairs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int head = block_index().x;
    const Run run = heads.run(block_index().y);
    // The last tokens have the most keys, so they start first.
    const int block_first = ((run.tokens - 1) / block_tokens - block_index().z) * block_tokens;
    if (block_first < 0) return;
    const int end_position = run.position + std::min(block_first + block_tokens, run.tokens);
    const int first_page = heads.visible_from(run.position + block_first).begin / page_keys;
    const int end_page = ((end_position - 1) / page_keys) + 1;
    const Pages pages{heads, run, heads.kv_head_of(head), end_position};
    pages.request(first_page);

    const int warp_first = std::min(block_first + (warp_index() * warp_tokens), run.tokens);
    const int rows = std::min(run.tokens - warp_first, int{warp_tokens});
    const int token = run.first_token + warp_first;
    Tiles state(row_of<Bf16>(queries, token) + (head * heads.width), queries.stride, rows,
                heads.width);
    for (int page = first_page; page < end_page; ++page) {
      const Bf16* keys = pages.receive(page, end_page);
      GPU_NO_UNROLL
      for (int first = 0; rows > 0 && first < page_keys; first += keys_at_once) {
        attend(state, run.position + warp_first, keys + (first * Pages::stride),
               (page * page_keys) + first);
      }
    }
    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      write(state, side, token, rows, head);
    }
  }

 private:
  // As many as leave room for their scores in the registers.
  static constexpr int keys_at_once = dim * tiles > 128 ? page_keys / 2 : page_keys;

  // `position` is the first query's, and `start` the first key's.
  GPU_FUNCTION void attend(Tiles& state, int position, const Bf16* keys, int start) const {
    const int end = start + keys_at_once;
    const Span first_sees = heads.visible_from(position);
    const Span last_sees = heads.visible_from(position + warp_tokens - 1);
    if (start >= last_sees.end || end <= first_sees.begin) return;
    const bool is_masked = start < last_sees.begin || end > first_sees.end;
    state.template attend<keys_at_once>(keys, heads.attention.scale, is_masked, [&](int side) {
      const Span visible = heads.visible_from(position + Tiles::row_of_side(side));
      return Span{visible.begin - start, visible.end - start};
    });
  }

  GPU_FUNCTION void write(const Tiles& state, int side, int token, int rows, int head) const {
    const float factor = 1.0F / warp_sum<4>(state.weight[side]);
    const int row = Tiles::row_of_side(side);
    if (row >= rows) return;
    Bf16* output = row_of<Bf16>(heads.attention.output, token + row) + (head * heads.head_dim());
    GPU_UNROLL
    for (int index = 0; index < dim / 4; index += 2) {
      const int column = Tiles::column_of(index);
      if (column >= heads.head_dim()) continue;
      const float left = Tiles::value_at(state.sums, side, index) * factor;
      const float right = Tiles::value_at(state.sums, side, index + 1) * factor;
      if (stores_pairs) {
        *reinterpret_cast<uint32_t*>(output + column) = bf16_pair(left, right);
      } else {
        store(output + column, left);
        if (column + 1 < heads.head_dim()) store(output + column + 1, right);
      }
    }
  }
};

}  // namespace shardlm::gpu
