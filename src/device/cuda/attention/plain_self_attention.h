// Training's attention and its gradients without tensor cores: for f32, for wide heads, and for
// heads that are not aligned.
#pragma once

#include "device/cuda/attention/sequences.h"
#include "device/cuda/packs.h"

namespace shardlm::gpu {

// Eight lanes hold one token's head, of at most `dim` columns. A warp's four tokens go through the
// other tokens together, one at a time.
template <class Element, int dim>
struct PlainTokens {
  static constexpr int token_lanes = 8;
  static constexpr int warp_tokens = warp_lanes / token_lanes;
  static constexpr int max_threads = 128;
  static constexpr int min_resident_blocks = 1;
  static constexpr int block_tokens = max_threads / token_lanes;
  static constexpr int64_t shared_bytes = 0;

  static constexpr int slots = dim / token_lanes;
  using Head = Pack<slots>;

  // Positions in the sequence. Lanes past its end repeat its last token, and write nothing.
  struct Positions {
    Span warp;
    int own;
    bool writes;

    GPU_FUNCTION explicit Positions(const Run& run) {
      const int first = (block_index().y * block_tokens) + (warp_index() * warp_tokens);
      const int wanted = first + (lane_index() / token_lanes);
      warp = {first, std::min(first + warp_tokens, run.tokens)};
      own = std::min(wanted, run.tokens - 1);
      writes = wanted == own;
    }
  };

  static GPU_FUNCTION int column_of(int slot) {
    return (slot * token_lanes) + (lane_index() % token_lanes);
  }

  static GPU_FUNCTION Head read(const Sequences& sequences, const Tensor& tensor, int token,
                                int head) {
    const Element* source = sequences.head_of<Element>(tensor, token, head);
    Head values{};
    GPU_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      if (column_of(slot) < sequences.head_dim) values[slot] = load(source + column_of(slot));
    }
    return values;
  }

  static GPU_FUNCTION void write(const Sequences& sequences, const Tensor& tensor, int token,
                                 int head, const Head& values, float factor) {
    auto* target = sequences.head_of<Element>(tensor, token, head);
    GPU_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      if (column_of(slot) < sequences.head_dim) {
        store(target + column_of(slot), values[slot] * factor);
      }
    }
  }

  static GPU_FUNCTION float dot(const Head& left, const Head& right) {
    return warp_sum<token_lanes>(total(product(left, right)));
  }

  // sums = decay * sums + weight * values
  static GPU_FUNCTION void blend(Head& sums, float decay, const Head& values, float weight) {
    GPU_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      sums[slot] = (decay * sums[slot]) + (weight * values[slot]);
    }
  }

  // Calls `visit` with the score, as an exponent of two, the key and the value of each token that
  // the warp sees. The score is -infinity where this lane's token does not see it.
  template <class Visit>
  static GPU_FUNCTION void walk_keys(const Sequences& sequences, const Sequences::Place& place,
                                     const Positions& positions, Visit visit) {
    const SelfAttention& attention = sequences.attention;
    const int first_token = place.run.first_token;
    const int kv_head = place.head / sequences.group_size;
    const Head query = read(sequences, attention.queries, first_token + positions.own, place.head);
    const Span visible = visible_from(positions.own, attention.window);
    for (int other = visible_from(positions.warp.begin, attention.window).begin;
         other < positions.warp.end; ++other) {
      const Head key = read(sequences, attention.keys, first_token + other, kv_head);
      const Head value = read(sequences, attention.values, first_token + other, kv_head);
      const float score = dot(query, key) * (attention.scale * log2_e);
      visit(visible.contains(other) ? score : -infinity, key, value);
    }
  }
};

template <class Element, int dim>
struct PlainSelfAttentionKernel : Sequences, PlainTokens<Element, dim> {
  using Tokens = PlainTokens<Element, dim>;
  using Head = typename Tokens::Head;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const Place own = place(query_heads);
    const typename Tokens::Positions positions(own.run);
    if (positions.warp.begin >= positions.warp.end) return;
    Head sums{};
    float max = -infinity;
    float weights = 0;
    Tokens::walk_keys(*this, own, positions, [&](float score, const Head&, const Head& value) {
      const float new_max = fmaxf(max, score);
      const float decay = power_of_two(max - shift_for(new_max));
      const float weight = power_of_two(score - shift_for(new_max));
      max = new_max;
      weights = (decay * weights) + weight;
      Tokens::blend(sums, decay, value, weight);
    });
    if (!positions.writes) return;
    const int token = own.run.first_token + positions.own;
    Tokens::write(*this, attention.output, token, own.head, sums, 1.0F / weights);
    if (Tokens::column_of(0) == 0) log_sum(token, own.head) = (max + log2f(weights)) / log2_e;
  }
};

template <class Element, int dim>
struct PlainQueryGradientKernel : SequenceGradients, PlainTokens<Element, dim> {
  using Tokens = PlainTokens<Element, dim>;
  using Head = typename Tokens::Head;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const Place own = place(query_heads);
    const typename Tokens::Positions positions(own.run);
    if (positions.warp.begin >= positions.warp.end) return;
    const int token = own.run.first_token + positions.own;
    const Head gradient = Tokens::read(*this, output_gradient, token, own.head);
    const QueryNote taken{
        log_sum(token, own.head) * log2_e,
        Tokens::dot(gradient, Tokens::read(*this, attention.output, token, own.head))};
    Head sums{};
    Tokens::walk_keys(*this, own, positions, [&](float score, const Head& key, const Head& value) {
      const float pull = Tokens::dot(gradient, value) - taken.mean_gradient;
      Tokens::blend(sums, 1.0F, key, power_of_two(score - taken.log2_sum) * pull);
    });
    if (!positions.writes) return;
    Tokens::write(*this, query_gradient, token, own.head, sums, attention.scale);
    if (Tokens::column_of(0) == 0) note(token, own.head) = taken;
  }
};

template <class Element, int dim>
struct PlainKeyGradientKernel : SequenceGradients, PlainTokens<Element, dim> {
  using Tokens = PlainTokens<Element, dim>;
  using Head = typename Tokens::Head;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [run, kv_head] = place(kv_heads);
    const typename Tokens::Positions positions(run);
    if (positions.warp.begin >= positions.warp.end) return;
    const int token = run.first_token + positions.own;
    const Head key = Tokens::read(*this, attention.keys, token, kv_head);
    const Head value = Tokens::read(*this, attention.values, token, kv_head);
    const int end = std::min(seeing(positions.warp.end - 1).end, run.tokens);
    Head key_sums{};
    Head value_sums{};
    for (int head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
      for (int other = positions.warp.begin; other < end; ++other) {
        const Head query = Tokens::read(*this, attention.queries, run.first_token + other, head);
        const Head gradient = Tokens::read(*this, output_gradient, run.first_token + other, head);
        const QueryNote& taken = note(run.first_token + other, head);
        const float score = Tokens::dot(query, key) * (attention.scale * log2_e);
        const float pull = Tokens::dot(gradient, value) - taken.mean_gradient;
        const float probability =
            seeing(positions.own).contains(other) ? power_of_two(score - taken.log2_sum) : 0.0F;
        Tokens::blend(value_sums, 1.0F, gradient, probability);
        Tokens::blend(key_sums, 1.0F, query, probability * pull);
      }
    }
    if (!positions.writes) return;
    Tokens::write(*this, key_gradient, token, kv_head, key_sums, attention.scale);
    Tokens::write(*this, value_gradient, token, kv_head, value_sums, 1.0F);
  }
};

}  // namespace shardlm::gpu
