// Training's attention and its gradients, on tensor cores. Every head of every tensor starts and
// ends on a multiple of 16 bytes.
#pragma once

#include "device/cuda/attention/query_block.h"
#include "device/cuda/attention/sequences.h"

namespace shardlm::gpu {

// A sequence's keys and values, with a turn for each page.
template <int dim, int threads>
struct KeyStream : StreamBuffers<dim> {
  using Buffers = StreamBuffers<dim>;

  const Sequences& sequences;
  Run run;
  int kv_head;

  GPU_FUNCTION void request(int page) const {
    const auto copy = [&](const Tensor& source, Bf16* target) {
      Buffers::template request_rows<threads>(
          target, sequences.head_of(source, run.first_token + (page * page_keys), kv_head),
          source.stride, run.tokens - (page * page_keys), sequences.head_dim);
    };
    copy(sequences.attention.keys, Buffers::buffer(page));
    copy(sequences.attention.values, Buffers::partner_of(Buffers::buffer(page)));
  }
};

template <int dim>
struct SelfAttentionKernel : Sequences {
  static constexpr int tiles = 2;
  using Block = QueryBlock<dim, tiles>;
  static constexpr int block_tokens = Block::tokens;
  static constexpr int max_threads = Block::threads;
  static constexpr int min_resident_blocks = 2;
  static constexpr int64_t shared_bytes = StreamBuffers<dim>::shared_bytes;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [run, head] = place(query_heads);
    const Block block(run, attention.window, block_index().y);
    if (block.is_empty()) return;
    const KeyStream<dim, max_threads> pages{{}, *this, run, head / group_size};
    pages.request(block.first_page());
    QueryTiles<dim, tiles> state(head_of(attention.queries, block.token(), head),
                                 attention.queries.stride, block.rows(), head_dim);
    block.attend(state, pages, attention.scale);

    GPU_UNROLL
    for (int side = 0; side < Block::Tiles::sides; ++side) {
      const float weight = warp_sum<4>(state.weight[side]);
      const int row = Block::Tiles::row_of_side(side);
      if (row >= block.rows()) continue;
      const int token = block.token() + row;
      Block::Tiles::write(state.sums, side, 1.0F / weight, head_of(attention.output, token, head),
                          head_dim, true);
      if (lane_index() % 4 == 0) log_sum(token, head) = (state.max[side] + log2f(weight)) / log2_e;
    }
  }
};

template <int dim>
struct QueryGradientKernel : SequenceGradients {
  // As many rows and keys at once as fit the registers.
  static constexpr int tiles = dim <= 64 ? 2 : 1;
  static constexpr int count = 32;
  using Block = QueryBlock<dim, tiles>;
  using Tiles = WarpTiles<dim, tiles>;
  using Rows = typename Tiles::Rows;
  static constexpr int block_tokens = Block::tokens;
  static constexpr int max_threads = Block::threads;
  static constexpr int min_resident_blocks = 2;
  static constexpr int64_t shared_bytes = StreamBuffers<dim>::shared_bytes;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const Place own = place(query_heads);
    const Block block(own.run, attention.window, block_index().y);
    if (block.is_empty()) return;
    const KeyStream<dim, max_threads> pages{{}, *this, own.run, own.head / group_size};
    pages.request(block.first_page());
    const auto read = [&](const Tensor& tensor) {
      return Tiles::read(head_of(tensor, block.token(), own.head), tensor.stride, block.rows(),
                         head_dim);
    };
    const Rows queries = read(attention.queries);
    const Rows gradients = read(output_gradient);
    const auto own_notes = take_notes(block, own.head, read(attention.output), gradients);

    typename Tiles::template Fragments<dim> sums{};
    block.template walk<count>(pages, [&](const Bf16* keys, bool is_masked, auto seen_by) {
      auto scores =
          Tiles::template score<count>(queries, keys, attention.scale, is_masked, seen_by);
      const auto pulls =
          Tiles::template dots<count>(gradients, StreamBuffers<dim>::partner_of(keys));
      GPU_UNROLL
      for (int index = 0; index < Tiles::sides * count / 4; ++index) {
        const int side = index % Tiles::sides;
        float& score = Tiles::value_at(scores, side, index / Tiles::sides);
        const float pull = Tiles::value_at(pulls, side, index / Tiles::sides);
        score =
            power_of_two(score - own_notes[side].log2_sum) * (pull - own_notes[side].mean_gradient);
      }
      Tiles::template add_weighted<count>(sums, scores, keys);
    });

    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      const int row = Tiles::row_of_side(side);
      if (row >= block.rows()) continue;
      Tiles::write(sums, side, attention.scale,
                   head_of(query_gradient, block.token() + row, own.head), head_dim, true);
    }
  }

 private:
  GPU_FUNCTION std::array<QueryNote, Tiles::sides> take_notes(const Block& block, int head,
                                                              const Rows& outputs,
                                                              const Rows& gradients) const {
    std::array<QueryNote, Tiles::sides> taken{};
    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      float sum = 0;
      GPU_UNROLL
      for (int index = 0; index < dim / 4; index += 2) {
        const uint32_t output = Tiles::pair_at(outputs, side, index);
        const uint32_t gradient = Tiles::pair_at(gradients, side, index);
        sum += (first_of(output) * first_of(gradient)) + (second_of(output) * second_of(gradient));
      }
      sum = warp_sum<4>(sum);
      const int row = Tiles::row_of_side(side);
      if (row >= block.rows()) continue;
      taken[side] = {log_sum(block.token() + row, head) * log2_e, sum};
      if (lane_index() % 4 == 0) note(block.token() + row, head) = taken[side];
    }
    return taken;
  }
};

// Some pages of the queries that share a KV head, one head after another, with their outputs'
// gradients. Each query's note lies in its row's padding. Rows of zeros add nothing to a gradient.
template <int dim, int threads>
struct QueryStream : StreamBuffers<dim> {
  using Buffers = StreamBuffers<dim>;

  const SequenceGradients& sequences;
  Run run;
  int kv_head;
  int first_page;
  int pages;

  GPU_FUNCTION int turns() const { return sequences.group_size * pages; }
  GPU_FUNCTION int position_of(int turn) const { return (first_page + (turn % pages)) * page_keys; }

  static GPU_FUNCTION const QueryNote& note_of(const Bf16* queries, int row) {
    return *reinterpret_cast<const QueryNote*>(queries + (row * Buffers::stride) + dim);
  }

  GPU_FUNCTION void request(int turn) const {
    const int head = (kv_head * sequences.group_size) + (turn / pages);
    const int token = run.first_token + position_of(turn);
    const int rows = run.tokens - position_of(turn);
    const auto copy = [&](const Tensor& source, Bf16* target) {
      Buffers::template request_rows<threads>(target, sequences.head_of(source, token, head),
                                              source.stride, rows, sequences.head_dim);
    };
    Bf16* queries = Buffers::buffer(turn);
    copy(sequences.attention.queries, queries);
    copy(sequences.output_gradient, Buffers::partner_of(queries));
    const int row = thread_index();
    if (row < page_keys) {
      start_copy(queries + (row * Buffers::stride) + dim, &sequences.note(token, head) + row,
                 row < rows);
    }
  }
};

// A block takes a page of keys and values, and each warp a tile of them. The first pages are seen
// by the most queries, and start first.
template <int dim>
struct KeyGradientKernel : SequenceGradients {
  // As many queries at once as fit the registers.
  static constexpr int count = dim <= 64 ? 32 : 16;
  static constexpr int block_tokens = page_keys;
  static constexpr int max_threads = block_tokens / tile_rows * warp_lanes;
  static constexpr int min_resident_blocks = dim <= 64 ? 3 : 2;
  static constexpr int64_t shared_bytes = StreamBuffers<dim>::shared_bytes;
  using Tiles = WarpTiles<dim, 1>;
  using Queries = QueryStream<dim, max_threads>;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [run, kv_head] = place(kv_heads);
    const int page = block_index().y;
    if (page * page_keys >= run.tokens) return;
    const int end_position = std::min(seeing(((page + 1) * page_keys) - 1).end, run.tokens);
    const Queries stream{{},      *this, run,
                         kv_head, page,  ((end_position - 1) / page_keys) + 1 - page};
    stream.request(0);

    const int position = std::min((page * page_keys) + (warp_index() * tile_rows), run.tokens);
    const int rows = std::min(run.tokens - position, int{tile_rows});
    const int token = run.first_token + position;
    State state{
        Tiles::read(head_of(attention.keys, token, kv_head), attention.keys.stride, rows, head_dim),
        Tiles::read(head_of(attention.values, token, kv_head), attention.values.stride, rows,
                    head_dim)};
    for (int turn = 0; turn < stream.turns(); ++turn) {
      const Bf16* queries = receive(stream, turn, {0, stream.turns()});
      const int start = stream.position_of(turn);
      GPU_NO_UNROLL
      for (int first = 0; rows > 0 && first < page_keys; first += count) {
        take(state, position, queries + (first * Tiles::stride), start + first);
      }
    }

    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      const int row = Tiles::row_of_side(side);
      if (row >= rows) continue;
      Tiles::write(state.key_sums, side, attention.scale,
                   head_of(key_gradient, token + row, kv_head), head_dim, true);
      Tiles::write(state.value_sums, side, 1.0F, head_of(value_gradient, token + row, kv_head),
                   head_dim, true);
    }
  }

 private:
  struct State {
    typename Tiles::Rows keys;
    typename Tiles::Rows values;
    typename Tiles::template Fragments<dim> key_sums{};
    typename Tiles::template Fragments<dim> value_sums{};
  };

  // `position` is the first key's, and `start` the first query's.
  GPU_FUNCTION void take(State& state, int position, const Bf16* queries, int start) const {
    const int end = start + count;
    const Span sees_first = seeing(position);
    const Span sees_last = seeing(position + tile_rows - 1);
    if (start >= sees_last.end || end <= sees_first.begin) return;
    const bool is_masked = start < sees_last.begin || end > sees_first.end;
    auto scores = Tiles::template score<count>(
        state.keys, queries, attention.scale, is_masked, [&](int side) {
          const Span sees = seeing(position + Tiles::row_of_side(side));
          return Span{sees.begin - start, sees.end - start};
        });
    const Bf16* gradients = Queries::partner_of(queries);
    auto pulls = Tiles::template dots<count>(state.values, gradients);
    GPU_UNROLL
    for (int index = 0; index < count / 4; ++index) {
      const QueryNote& query = Queries::note_of(queries, Tiles::column_of(index));
      GPU_UNROLL
      for (int side = 0; side < Tiles::sides; ++side) {
        float& score = Tiles::value_at(scores, side, index);
        float& pull = Tiles::value_at(pulls, side, index);
        score = power_of_two(score - query.log2_sum);
        pull = score * (pull - query.mean_gradient);
      }
    }
    Tiles::template add_weighted<count>(state.value_sums, scores, gradients);
    Tiles::template add_weighted<count>(state.key_sums, pulls, queries);
  }
};

}  // namespace shardlm::gpu
