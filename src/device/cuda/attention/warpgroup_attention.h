// Attention for long runs on Hopper. A block's two warpgroups take turns at the tensor cores: while
// the products of one run, the other works out its softmax.
#pragma once

#include "device/cuda/attention/query_block.h"
#include "device/cuda/warpgroup.h"

namespace shardlm::gpu {

// Streams a run's keys and values through shared memory, in the panels of start_product. Turn t has
// the keys of the tth tile and the values of the one before, as those are multiplied together.
template <int dim, int threads>
class PanelStream {
 public:
  static constexpr int tile_pages = 2;
  static constexpr int tile_keys = tile_pages * page_keys;
  static constexpr int panel_columns = 64;
  static constexpr int row_bytes = panel_columns * sizeof(Bf16);
  static constexpr int panel_bytes = tile_keys * row_bytes;
  static constexpr int tile_bytes = dim / panel_columns * panel_bytes;
  static constexpr int stages = 3;
  static constexpr int64_t shared_bytes = stages * 2 * tile_bytes;

  // Slots from `end_position` on may hold anything, so they are read as zeros.
  GPU_FUNCTION PanelStream(const Heads<Bf16>& heads, const Run& run, int kv_head, int first_page,
                           int end_position)
      : start_(heads.keys_in(0, kv_head) + (first_row() * heads.width) + column()),
        table_(row_of<int32_t>(heads.attention.batch.pages, 0) + run.first_page + first_page),
        page_stride_(2 * heads.kv_heads() * heads.page_elements()),
        width_(heads.width),
        keys_(end_position - (first_page * page_keys)),
        next_pages_(pages_of(0)) {}

  GPU_FUNCTION int tiles() const { return (keys_ + tile_keys - 1) / tile_keys; }

  static GPU_FUNCTION std::byte* keys(int turn) {
    return static_cast<std::byte*>(shared_memory()) + (turn % stages * 2 * tile_bytes);
  }

  static GPU_FUNCTION std::byte* values(int turn) { return keys(turn) + tile_bytes; }

  // The turns come in order. The table of pages is read a turn ahead.
  GPU_FUNCTION void request(int turn) {
    if (turn > 0 && turn <= tiles()) copy(values(turn), turn - 1, page_keys * width_);
    pages_ = next_pages_;
    next_pages_ = pages_of(turn + 1);
    if (turn < tiles()) copy(keys(turn), turn, 0);
  }

 private:
  using Pages = std::array<int32_t, tile_pages>;

  static constexpr int row_chunks = dim / 8;
  static constexpr int rows_at_once = threads / row_chunks;

  static GPU_FUNCTION int first_row() { return thread_index() / row_chunks; }
  static GPU_FUNCTION int column() { return thread_index() % row_chunks * 8; }

  GPU_FUNCTION Pages pages_of(int tile) const {
    const int last = (keys_ - 1) / page_keys;
    return {table_[std::min(tile_pages * tile, last)],
            table_[std::min((tile_pages * tile) + 1, last)]};
  }

  GPU_FUNCTION void copy(std::byte* tile, int index, int offset) const {
    const int chunk = (column() % panel_columns / 8) ^ (first_row() % 8);
    std::byte* target = tile + (column() / panel_columns * panel_bytes) +
                        (first_row() * row_bytes) + (chunk * int{sizeof(Chunk)});
    const int rows = column() < width_ ? keys_ - (index * tile_keys) - first_row() : 0;
    GPU_UNROLL
    for (int page = 0; page < tile_pages; ++page) {
      const Bf16* source = start_ + (int64_t{pages_[page]} * page_stride_) + offset;
      GPU_UNROLL
      for (int in_page = 0; in_page < page_keys; in_page += rows_at_once) {
        const int row = (page * page_keys) + in_page;
        start_copy(target + (row * row_bytes), source + (in_page * width_), row < rows);
      }
    }
  }

  const Bf16* start_;
  const int32_t* table_;
  int page_stride_;
  int width_;
  int keys_;
  Pages next_pages_;
  Pages pages_{};
};

// The grid is query heads x runs x blocks of tokens. The scale is positive.
template <int dim>
struct WarpgroupAttentionKernel {
  static constexpr bool needs_warpgroups = true;
  static constexpr int warps = 8;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int tokens = warps * tile_rows;

  using Stream = PanelStream<dim, max_threads>;
  static constexpr int64_t shared_bytes = Stream::shared_bytes;

  Heads<Bf16> heads;
  Tensor queries;  // from PrepareHeadsKernel
  bool stores_pairs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    if constexpr (GPU_HAS_WARPGROUPS) attend();
  }

 private:
  using Block = QueryBlock<dim, 1, warps>;
  using Tiles = WarpTiles<dim, 1>;
  static constexpr int tile_keys = Stream::tile_keys;

  struct State {
    typename Tiles::Rows queries;
    typename Tiles::template Fragments<tile_keys> scores{};
    std::array<Chunk, tile_keys / 16> weights{};
    typename Tiles::template Fragments<dim> sums{};
    // For each side.
    std::array<float, 2> max{-infinity, -infinity};
    std::array<float, 2> weight{};
    std::array<float, 2> decay{};
  };

  GPU_FUNCTION void attend() const {
    const int head = block_index().x;
    const Block block(heads.run(block_index().y), heads.attention.window, block_index().z);
    if (block.is_empty()) return;
    Stream stream(heads, block.run, heads.kv_head_of(head), block.first_page(),
                  block.end_position());
    stream.request(0);
    stream.request(1);
    State state{Tiles::read(row_of<Bf16>(queries, block.token()) + (head * heads.width),
                            queries.stride, block.rows(), heads.width)};
    receive();
    // From here on, the second warpgroup is one barrier behind the first.
    const bool is_first = warp_index() < warps / 2;
    if (!is_first) meet_warpgroups<max_threads>();

    start_scores(state, 0);
    finish_product_groups<0>();
    weigh(state, stream, block, 0);
    round_weights(state);
    GPU_NO_UNROLL
    for (int turn = 1; turn < stream.tiles(); ++turn) {
      meet_warpgroups<max_threads>();
      start_scores(state, turn);
      start_sums(state, turn);
      finish_product_groups<1>();
      weigh(state, stream, block, turn);
      finish_sums(state);
      GPU_UNROLL
      for (int index = 0; index < dim / 2; ++index) {
        Tiles::value_at(state.sums, index % 2, index / 2) *= state.decay[index % 2];
      }
      round_weights(state);
    }
    if (is_first) meet_warpgroups<max_threads>();
    start_sums(state, stream.tiles());
    finish_sums(state);
    block.write(heads, head, state.sums, state.weight, stores_pairs);
  }

  static GPU_FUNCTION void receive() {
    finish_copies();
    show_to_products();
    meet_warpgroups<max_threads>();
  }

  static GPU_FUNCTION void start_scores(State& state, int turn) {
    constexpr int panel_steps = Stream::panel_columns / 16;
    const std::byte* keys = Stream::keys(turn);
    pin(state.scores[0]);
    begin_products();
    start_product<false, false>(state.scores[0], state.queries[0][0], keys, Stream::panel_bytes);
    GPU_UNROLL
    for (int step = 1; step < dim / 16; ++step) {
      const int offset = (step / panel_steps * Stream::panel_bytes) +
                         (step % panel_steps * 16 * int{sizeof(Bf16)});
      start_product<false, true>(state.scores[0], state.queries[0][step], keys + offset,
                                 Stream::panel_bytes);
    }
    end_product_group();
  }

  static GPU_FUNCTION void start_sums(State& state, int turn) {
    pin(state.sums[0]);
    begin_products();
    GPU_UNROLL
    for (int step = 0; step < tile_keys / 16; ++step) {
      start_product<true, true>(state.sums[0], state.weights[step],
                                Stream::values(turn) + (16 * step * Stream::row_bytes),
                                Stream::panel_bytes);
    }
    end_product_group();
  }

  static GPU_FUNCTION void finish_sums(State& state) {
    finish_product_groups<0>();
    pin(state.sums[0]);
  }

  // Hands the tensor cores to the other warpgroup, which has left the stage that is requested, and
  // turns the finished scores into weights.
  GPU_FUNCTION void weigh(State& state, Stream& stream, const Block& block, int turn) const {
    pin(state.scores[0]);
    receive();
    stream.request(turn + 2);
    const int start = (block.first_page() * page_keys) + (turn * tile_keys);
    if (block.is_masked(start, tile_keys)) {
      Tiles::template mask<tile_keys>(state.scores,
                                      [&](int side) { return block.seen_by(side, start); });
    }
    const float scale = heads.attention.scale * log2_e;
    GPU_UNROLL
    for (int side = 0; side < 2; ++side) {
      float max = -infinity;
      GPU_UNROLL
      for (int index = 0; index < tile_keys / 4; ++index) {
        max = fmaxf(max, Tiles::value_at(state.scores, side, index));
      }
      max = fmaxf(state.max[side], warp_max<4>(max) * scale);
      const float shift = shift_for(max);
      state.decay[side] = power_of_two(state.max[side] - shift);
      state.max[side] = max;
      float weight = state.weight[side] * state.decay[side];
      GPU_UNROLL
      for (int index = 0; index < tile_keys / 4; ++index) {
        float& value = Tiles::value_at(state.scores, side, index);
        value = power_of_two(fmaf(value, scale, -shift));
        weight += value;
      }
      state.weight[side] = weight;
    }
    pin(state.scores[0]);
  }

  static GPU_FUNCTION void round_weights(State& state) {
    GPU_UNROLL
    for (int step = 0; step < tile_keys / 16; ++step) {
      state.weights[step] = as_rows(state.scores[0][2 * step], state.scores[0][(2 * step) + 1]);
    }
  }
};

}  // namespace shardlm::gpu
