// A whole Attention for runs of one token each, as in generation, in one kernel.
#pragma once

#include "device/cuda/attention/attention_tile.h"
#include "device/cuda/attention/key_split.h"

namespace shardlm::gpu {

// The grid is runs x KV heads x KeySplit. The query heads of a group are the rows of one tile, so
// each key is read once. Each warp takes 16 keys of every page.
template <int dim>
struct StepAttentionKernel {
  static constexpr int warp_keys = 16;
  static constexpr int warps = page_keys / warp_keys;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;

  using Pages = PageStream<dim, max_threads>;
  using Tile = QueryTiles<dim, 1>;

  // The page buffers, which end up holding the warps' partial results, and then the queries.
  static constexpr int64_t shared_bytes =
      Pages::shared_bytes + (tile_rows * Pages::stride * sizeof(Bf16));

  Heads<Bf16> heads;
  KeySplit split;

  GPU_FUNCTION void operator()() const {
    const int kv_head = block_index().y;
    const Run run = heads.run(block_index().x);
    const int slot = heads.slot_of(run.first_token);
    const Span visible = visible_from(run.position, heads.attention.window);
    const KeyShare share = split.share_of(visible);
    if (share.pages.begin == share.pages.end) return;
    if (thread_index() == 0) {
      prefetch(heads.keys_of(run, share.pages.begin, kv_head),
               2 * heads.page_elements() * static_cast<int>(sizeof(Bf16)));
    }
    wait_for_earlier_kernels();
    let_next_kernel_start();

    // The last block stores the new key and value, and cannot ask for their page before that.
    const Pages pages{{}, heads, run, kv_head, visible.end};
    const int new_page = run.position / page_keys;
    if (share.pages.begin != new_page) {
      pages.request(share.pages.begin);
    }
    const Span group = heads.group_of(kv_head);
    const int rows = group.end - group.begin;
    Bf16* queries = Pages::buffer(0) + (2 * Pages::buffer_elements);
    const int jobs = rows + (share.pages.end > new_page ? 2 : 0);
    for (int job = warp_index(); job < jobs; job += warps) {
      const int head = job < rows
                           ? group.begin + job
                           : heads.query_heads() + ((job - rows) * heads.kv_heads()) + kv_head;
      Bf16* target = job < rows ? queries + (job * Pages::stride) : heads.cache_row(slot, head);
      heads.template prepare<dim>(run.first_token, head, target);
    }
    sync_block();
    if (share.pages.begin == new_page) {
      pages.request(new_page);
    }

    Tile tile(queries, Pages::stride, rows, heads.width);
    for (int page = share.pages.begin; page < share.pages.end; ++page) {
      const int first_key = warp_index() * warp_keys;
      const Bf16* keys = receive(pages, page, share.pages.end) + (first_key * Pages::stride);
      const int start = (page * page_keys) + first_key;
      const Span seen{visible.begin - start, visible.end - start};
      tile.template attend<warp_keys>(keys, heads.attention.scale, true, [&](int) { return seen; });
    }

    sync_block();
    auto* by_warp = static_cast<float*>(shared_memory());
    write(tile, 0, rows, by_warp);
    write(tile, 1, rows, by_warp);
    sync_block();
    split.finish<warps>(heads, by_warp, run.first_token, group,
                        (block_index().x * heads.kv_heads()) + kv_head, share.busy_blocks);
  }

 private:
  GPU_FUNCTION void write(const Tile& tile, int side, int rows, float* by_warp) const {
    const float weight = warp_sum<4>(tile.weight[side]);
    const int row = Tile::Tiles::row_of_side(side);
    if (row >= rows) {
      return;
    }
    float* partial = by_warp + (((warp_index() * rows) + row) * partial_floats(heads.width));
    GPU_UNROLL
    for (int index = 0; index < dim / 4; ++index) {
      const int column = Tile::Tiles::column_of(index);
      if (column < heads.width) {
        partial[column] = Tile::Tiles::value_at(tile.sums, side, index);
      }
    }
    if (Tile::Tiles::column_of(0) == 0) {
      partial[heads.width] = tile.max[side];
      partial[heads.width + 1] = weight;
    }
  }
};

}  // namespace shardlm::gpu
