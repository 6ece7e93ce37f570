// Attention for runs of many tokens, on tensor cores, without ever storing the scores.
#pragma once

#include "device/cuda/kernels/query_block.h"

namespace shardlm::gpu {

// The grid is query heads x runs x blocks of tokens.
template <int dim, int tiles>
struct PromptAttentionKernel {
  using Block = QueryBlock<dim, tiles>;
  static constexpr int max_threads = Block::threads;
  static constexpr int min_resident_blocks = 1;

  using Pages = PageStream<dim, max_threads>;

  Heads<Bf16> heads;
  Tensor queries;  // from PrepareHeadsKernel
  bool stores_pairs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int head = block_index().x;
    const Block block(heads.run(block_index().y), heads.attention.window, block_index().z);
    if (block.is_empty()) return;
    const Pages pages{{}, heads, block.run, heads.kv_head_of(head), block.end_position()};
    pages.request(block.first_page());
    QueryTiles<dim, tiles> state(row_of<Bf16>(queries, block.token()) + (head * heads.width),
                                 queries.stride, block.rows(), heads.width);
    block.attend(state, pages, heads.attention.scale);

    GPU_UNROLL
    for (int side = 0; side < Block::Tiles::sides; ++side) {
      const float factor = 1.0F / warp_sum<4>(state.weight[side]);
      const int row = Block::Tiles::row_of_side(side);
      if (row >= block.rows()) continue;
      Bf16* output = row_of<Bf16>(heads.attention.output, block.token() + row);
      Block::Tiles::write(state.sums, side, factor, output + (head * heads.head_dim()),
                          heads.head_dim(), stores_pairs);
    }
  }
};

}  // namespace shardlm::gpu
