// A whole Attention for the short runs of generation, a token and its draft, in one kernel.
#pragma once

#include "device/cuda/attention/attention_tile.h"
#include "device/cuda/attention/key_split.h"

namespace shardlm::gpu {

// The grid is tokens x KV heads x KeySplit. The query heads of a group are the rows of one tile, so
// a token reads each key once. Each warp takes 16 keys of every page.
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
    const int token = block_index().x;
    const Run run = heads.run_of(token);
    const int slot = heads.slot_of(token);
    const Span visible =
        visible_from(run.position + token - run.first_token, heads.attention.window);
    const KeyShare share = split.share_of(visible);
    const bool is_idle = share.pages.begin == share.pages.end;
    if (!is_idle && thread_index() == 0) {
      prefetch(heads.keys_of(run, share.pages.begin, kv_head),
               2 * heads.page_elements() * static_cast<int>(sizeof(Bf16)));
    }
    // Even an idle block waits, or two blocks of the next kernel would share its multiprocessor.
    begin_kernel();
    if (is_idle) return;

    // A block stores the run's keys and values that fall in its pages, and cannot ask for a page
    // before that. The blocks of a run's tokens store the same bytes, so none waits for another.
    const Pages pages{{}, heads, run, kv_head, visible.end};
    const Span stored{std::max(run.position, share.pages.begin * page_keys),
                      std::min(visible.end, share.pages.end * page_keys)};
    const bool starts_on_old_page = share.pages.begin < run.position / page_keys;
    if (starts_on_old_page) {
      pages.request(share.pages.begin);
    }
    const Span group = heads.group_of(kv_head);
    const int rows = group.end - group.begin;
    Bf16* queries = Pages::buffer(0) + (Pages::buffers * Pages::buffer_elements);
    const int jobs = rows + (2 * std::max(stored.end - stored.begin, 0));
    for (int job = warp_index(); job < jobs; job += warps) {
      int source = token;
      int head = group.begin + job;
      Bf16* target = queries + (std::min(job, rows) * Pages::stride);
      if (job >= rows) {
        source = run.first_token + stored.begin - run.position + ((job - rows) / 2);
        head = heads.query_heads() + ((job - rows) % 2 * heads.kv_heads()) + kv_head;
        target = heads.cache_row(source == token ? slot : heads.slot_of(source), head);
      }
      heads.template prepare<dim>(source, head, target);
    }
    sync_block();
    if (!starts_on_old_page) {
      pages.request(share.pages.begin);
    }

    Tile tile(queries, Pages::stride, rows, heads.width);
    for (int page = share.pages.begin; page < share.pages.end; ++page) {
      const int first_key = warp_index() * warp_keys;
      const Bf16* keys = receive(pages, page, share.pages) + (first_key * Pages::stride);
      const int start = (page * page_keys) + first_key;
      const Span seen{visible.begin - start, visible.end - start};
      tile.template attend<warp_keys>(keys, heads.attention.scale, true, [&](int) { return seen; });
    }

    sync_block();
    auto* by_warp = static_cast<float*>(shared_memory());
    write(tile, 0, rows, by_warp);
    write(tile, 1, rows, by_warp);
    sync_block();
    split.finish<warps>(heads, by_warp, token, group, (token * heads.kv_heads()) + kv_head,
                        share.busy_blocks);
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
