// Attention for runs of many tokens, on tensor cores, without ever storing the scores.
#pragma once

#include "device/cuda/kernels/attention_tile.h"

namespace shardlm::gpu {

// The grid is query heads x runs x tiles of tokens. Each warp takes 16 of the block's tokens.
template <int dim>
struct PromptAttentionKernel {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int block_tokens = warps * tile_queries;

  using Pages = PageStream<dim, max_threads>;
  using Tile = QueryTile<dim>;

  Heads<Bf16> heads;
  Tensor queries;  // from PrepareHeadsKernel
  bool stores_pairs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int head = block_index().x;
    const Run run = heads.run(block_index().y);
    // The last tokens have the most keys, so they start first.
    const int block_first = ((run.tokens - 1) / block_tokens - block_index().z) * block_tokens;
    if (block_first < 0) {
      return;
    }
    const int end_position = run.position + std::min(block_first + block_tokens, run.tokens);
    const int first_page = heads.visible_from(run.position + block_first).begin / page_keys;
    const int end_page = ((end_position - 1) / page_keys) + 1;
    const Pages pages{heads, run, heads.kv_head_of(head), end_position};
    pages.request(first_page);

    const int warp_first = std::min(block_first + (warp_index() * tile_queries), run.tokens);
    const int rows = std::min(run.tokens - warp_first, int{tile_queries});
    const int token = run.first_token + warp_first;
    const int position = run.position + warp_first;
    Tile tile;
    tile.load_queries(row_of<Bf16>(queries, token) + (int64_t{head} * heads.width), queries.stride,
                      rows, heads.width);

    const Span first_sees = heads.visible_from(position);
    const Span last_sees = heads.visible_from(position + tile_queries - 1);
    const Span upper = heads.visible_from(position + Tile::row_of_side(0));
    const Span lower = heads.visible_from(position + Tile::row_of_side(1));
    for (int page = first_page; page < end_page; ++page) {
      const Bf16* keys = pages.receive(page, end_page);
      const int start = page * page_keys;
      if (rows > 0 && start < last_sees.end && start + page_keys > first_sees.begin) {
        const bool is_masked = start < last_sees.begin || start + page_keys > first_sees.end;
        tile.template attend<page_keys>(keys, heads.attention.scale, is_masked,
                                        {Span{upper.begin - start, upper.end - start},
                                         Span{lower.begin - start, lower.end - start}});
      }
    }
    write(tile, 0, token, rows, head);
    write(tile, 1, token, rows, head);
  }

 private:
  GPU_FUNCTION void write(const Tile& tile, int side, int token, int rows, int head) const {
    const float factor = 1.0F / warp_sum<4>(tile.weight[side]);
    const int row = Tile::row_of_side(side);
    if (row >= rows) {
      return;
    }
    Bf16* output =
        row_of<Bf16>(heads.attention.output, token + row) + (int64_t{head} * heads.head_dim());
    const int first = 2 * side;
    GPU_UNROLL
    for (int group = 0; group < dim / 8; ++group) {
      const int column = (8 * group) + Tile::first_column();
      const float left = tile.sums[group][first] * factor;
      const float right = tile.sums[group][first + 1] * factor;
      if (column >= heads.head_dim()) {
        continue;
      }
      if (stores_pairs) {
        *reinterpret_cast<uint32_t*>(output + column) = bf16_pair(left, right);
        continue;
      }
      store(output + column, left);
      if (column + 1 < heads.head_dim()) {
        store(output + column + 1, right);
      }
    }
  }
};

}  // namespace shardlm::gpu
