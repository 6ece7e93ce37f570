// SelfAttentionGradient. A tile pairs a block of keys with a block of queries, and adds to the
// gradients of both. The tiles of one diagonal share no block, so they run together, and the
// diagonals run in turn. That fixes the order of every sum without computing any score twice.
#include <algorithm>

#include "device/cpu/attention/chosen-inl.h"
#include "device/cpu/attention/sequences-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t tile_tokens = 128;

// A gradient in f32, head by head.
struct HeadSums {
  float* data;
  int64_t tokens;
  int64_t width;

  float* at(int64_t head, int64_t token) const {
    return data + (((head * tokens) + token) * width);
  }
};

struct GradientSums {
  HeadSums queries;
  HeadSums keys;
  HeadSums values;
};

// Its scores have a row for each key, so that only the queries' gradient needs them transposed.
template <class Packed>
class Tile {
 public:
  static constexpr int64_t stride = packed_stride<Packed>(tile_tokens);

  struct Scratch {
    PackingSpace<Packed, tile_tokens, max_head_dim> keys, values, queries, output_gradients;
    PackingSpace<Packed, max_head_dim, tile_tokens> keys_across, queries_across,
        output_gradients_across;
    PackingSpace<Packed, tile_tokens, tile_tokens> score_gradients_across;
    alignas(line_bytes) float scores[score_rows][tile_tokens];
    alignas(line_bytes) float weight_gradients[score_rows][tile_tokens];
    alignas(line_bytes) Packed weights[score_rows][stride];
    alignas(line_bytes) Packed score_gradients[tile_tokens][stride];
    alignas(line_bytes) float log_sums[tile_tokens];
    // Each query's mean of its weights' gradients, which is its output times that one's gradient.
    alignas(line_bytes) float means[tile_tokens];
    // By key and query: 0 where sparsity hides the one from the other.
    alignas(line_bytes) float is_chosen[tile_tokens][tile_tokens];
  };

  Tile(const SelfAttentionGradient& kernel, const GradientSums& sums, Range keys, Range queries,
       Scratch& scratch)
      : kernel_(kernel),
        forward_(kernel.forward),
        sums_(sums),
        scratch_(scratch),
        keys_(keys),
        queries_(queries),
        width_(sums.keys.width) {}

  // `origin` is the sequence's first token.
  void run(int64_t kv_head, int64_t origin) {
    is_sparse_ = !forward_.sparsity.is_dense_at(queries_.end - 1 - origin);
    if (is_sparse_) mark_chosen(origin);
    const Tensor keys = head_of(forward_.keys, forward_.head_dim, kv_head, keys_);
    const Side<Packed> key_rows = scratch_.keys.operands({keys});
    const Side<Packed> keys_across = scratch_.keys_across.strips({keys, true});
    const Side<Packed> value_rows =
        scratch_.values.operands({head_of(forward_.values, forward_.head_dim, kv_head, keys_)});
    const int64_t group_size = forward_.queries.columns / forward_.keys.columns;
    for (int64_t member = 0; member < group_size; ++member) {
      const int64_t head = (kv_head * group_size) + member;
      measure_queries(head);
      if (is_first() && !forward_.sinks.empty()) differentiate_sink(head);
      add_to_keys_and_values(head, kv_head, key_rows, value_rows, member > 0 || !is_first());
      add_to_queries(head, keys_across);
    }
  }

 private:
  // The main diagonal comes first, and reaches every key and query.
  bool is_first() const { return keys_ == queries_; }

  void mark_chosen(int64_t origin) {
    for (int64_t query = 0; query < queries_.size(); ++query) {
      const int64_t token = queries_.begin + query;
      for (int64_t first = 0; first < keys_.size(); first += page_tokens) {
        const uint64_t chosen = chosen_in_page(forward_.sparsity, token, token - origin,
                                               (keys_.begin + first - origin) / page_tokens);
        for (int64_t key = 0; key < page_tokens; ++key) {
          scratch_.is_chosen[first + key][query] = static_cast<float>((chosen >> key) & 1);
        }
      }
    }
  }

  void measure_queries(int64_t head) {
    const int64_t head_dim = forward_.head_dim;
    for (int64_t query = 0; query < queries_.size(); ++query) {
      const Row output(forward_.output, queries_.begin + query, head * head_dim);
      const Row gradient(kernel_.output_gradient, queries_.begin + query, head * head_dim);
      Vector sum = splat(0);
      for (int64_t index = 0; index < head_dim; index += lanes) {
        const int64_t left = head_dim - index;
        sum = hn::MulAdd(output.get(index, left), gradient.get(index, left), sum);
      }
      scratch_.means[query] = hn::ReduceSum(floats, sum);
    }
    std::copy_n(forward_.log_sums.row<float>(head) + queries_.begin, queries_.size(),
                scratch_.log_sums);
  }

  // Its value is zero, and so is its weight's gradient.
  void differentiate_sink(int64_t head) {
    const float sink = sink_of(forward_, head);
    for (int64_t query = 0; query < queries_.size(); ++query) {
      const float weight = hn::GetLane(fast_exp(splat(sink - scratch_.log_sums[query])));
      kernel_.sink_gradients.row<float>(queries_.begin + query)[head] =
          -weight * scratch_.means[query];
    }
  }

  void add_to_keys_and_values(int64_t head, int64_t kv_head, Side<Packed> keys, Side<Packed> values,
                              bool accumulate) {
    const int64_t head_dim = forward_.head_dim;
    const Tensor queries = head_of(forward_.queries, head_dim, head, queries_);
    const Tensor gradients = head_of(kernel_.output_gradient, head_dim, head, queries_);
    const Side<Packed> query_strips = scratch_.queries.strips({queries});
    const Side<Packed> gradient_strips = scratch_.output_gradients.strips({gradients});
    const Side<Packed> queries_across = scratch_.queries_across.strips({queries, true});
    const Side<Packed> gradients_across =
        scratch_.output_gradients_across.strips({gradients, true});

    for (int64_t first = 0; first < keys_.size(); first += score_rows) {
      const Range rows = block_of(keys_, score_rows, first / score_rows);
      std::fill_n(scratch_.score_gradients[first], rows.size() * stride, Packed{});
      const Range seeing = within(queries_, queries_that_see(forward_, rows));
      if (seeing.empty()) continue;
      const Range columns = whole_strips(seeing);
      const auto pair_up = [&](Side<Packed> left, Side<Packed> right, float* sums) {
        multiply(product_of(left.from_row(first), right, {0, head_dim}, sums, tile_tokens, false)
                     .from(0, columns.begin / strip_rows),
                 rows.size(), columns.size() / strip_rows);
      };
      const auto add_up = [&](const Packed* left, Side<Packed> right, const HeadSums& sums) {
        multiply(product_of({left, stride}, right, {columns.begin, seeing.end},
                            sums.at(kv_head, rows.begin), width_, accumulate),
                 rows.size(), width_ / strip_rows);
      };
      pair_up(keys, query_strips, scratch_.scores[0]);
      pair_up(values, gradient_strips, scratch_.weight_gradients[0]);
      for (int64_t row = 0; row < rows.size(); ++row) {
        weigh(first + row, row, columns);
      }
      add_up(scratch_.weights[0], gradients_across, sums_.values);
      add_up(scratch_.score_gradients[first], queries_across, sums_.keys);
    }
  }

  void weigh(int64_t key, int64_t row, Range columns) {
    const Range token{keys_.begin + key, keys_.begin + key + 1};
    const Range seeing = within(queries_, queries_that_see(forward_, token));
    const Vector scale = splat(forward_.scale);
    Scratch& scratch = scratch_;
    const bool is_sparse = is_sparse_;
    for (int64_t query = columns.begin; query < columns.end; query += lanes) {
      Vector weight = fast_exp(hn::Sub(hn::Mul(load(scratch.scores[row] + query), scale),
                                       load(scratch.log_sums + query)));
      const Vector excess =
          hn::Sub(load(scratch.weight_gradients[row] + query), load(scratch.means + query));
      Vector gradient = hn::Mul(weight, hn::Mul(excess, scale));
      if (is_sparse || query < seeing.begin || query + lanes > seeing.end) {
        auto sees = lanes_in(seeing, query);
        if (is_sparse) sees = hn::And(sees, hn::Gt(load(scratch.is_chosen[key] + query), splat(0)));
        weight = hn::IfThenElseZero(sees, weight);
        gradient = hn::IfThenElseZero(sees, gradient);
      }
      store(weight, scratch.weights[row] + query);
      store(gradient, scratch.score_gradients[key] + query);
    }
  }

  void add_to_queries(int64_t head, Side<Packed> keys_across) {
    const Tensor by_key{reinterpret_cast<std::byte*>(scratch_.score_gradients),
                        per_lane<Packed> == 1 ? DType::f32 : DType::bf16, keys_.size(),
                        queries_.size(), stride};
    const Side<Packed> by_query = scratch_.score_gradients_across.operands({by_key, true});
    for (int64_t first = 0; first < queries_.size(); first += score_rows) {
      const Range rows = block_of(queries_, score_rows, first / score_rows);
      const Range seen = within(keys_, keys_seen_by(forward_, rows));
      if (seen.empty()) continue;
      multiply(
          product_of(by_query.from_row(first), keys_across, {whole_strips(seen).begin, seen.end},
                     sums_.queries.at(head, rows.begin), width_, !is_first()),
          rows.size(), width_ / strip_rows);
    }
  }

  const SelfAttentionGradient& kernel_;
  const SelfAttention& forward_;
  const GradientSums& sums_;
  Scratch& scratch_;
  Range keys_;
  Range queries_;
  int64_t width_;
  bool is_sparse_ = false;
};

template <class Packed>
void add_tiles(const SelfAttentionGradient& kernel, const GradientSums& sums,
               KernelContext& context) {
  using Scratch = Tile<Packed>::Scratch;
  const SelfAttention& forward = kernel.forward;
  const int64_t kv_heads = forward.keys.columns / forward.head_dim;
  const int64_t sequences = forward.bounds.columns - 1;
  const int64_t blocks = divide_up(forward.longest_sequence, tile_tokens);
  const int64_t diagonals = std::min(blocks, 1 + divide_up(reach_of(forward) - 1, tile_tokens));
  for (int64_t diagonal = 0; diagonal < diagonals; ++diagonal) {
    const int64_t tiles = blocks - diagonal;
    context.for_each_with<Scratch>(
        sequences * kv_heads * tiles, [&](int64_t task, Scratch& scratch) {
          const Range sequence = sequence_of(forward, task / tiles / kv_heads);
          const Range keys = block_of(sequence, tile_tokens, task % tiles);
          const Range queries = block_of(sequence, tile_tokens, (task % tiles) + diagonal);
          if (queries.empty()) return;
          Tile<Packed>(kernel, sums, keys, queries, scratch)
              .run(task / tiles % kv_heads, sequence.begin);
        });
  }
}

void store_gradient(const HeadSums& sums, int64_t head_dim, int64_t token, const Tensor& gradient) {
  for (int64_t head = 0; head < gradient.columns / head_dim; ++head) {
    const Row source(Tensor::dense(sums.at(head, token), DType::f32, 1, head_dim), 0);
    Row(gradient, token, head * head_dim).take(source, head_dim, false);
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
