// SelfAttention. A block of one head's queries passes over blocks of keys, and keeps a running
// maximum, sum and output for each query.
#include <algorithm>
#include <cmath>
#include <limits>

#include "device/cpu/attention/chosen-inl.h"
#include "device/cpu/attention/sequences-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t block_tokens = 256;

template <class Packed>
class QueryBlockAttention {
 public:
  struct Scratch {
    PackingSpace<Packed, block_tokens, max_head_dim> queries;
    PackingSpace<Packed, block_tokens, max_head_dim> keys;
    PackingSpace<Packed, max_head_dim, block_tokens> values;
    alignas(line_bytes) float scores[score_rows][block_tokens];
    alignas(line_bytes) Packed weights[score_rows][block_tokens];
    alignas(line_bytes) float outputs[block_tokens * max_head_dim];
    float maxima[block_tokens];
    // Each lane holds a part of a query's sum.
    alignas(line_bytes) float sums[block_tokens][lanes];
  };

  QueryBlockAttention(const SelfAttention& kernel, int64_t head, Range queries, Scratch& scratch)
      : kernel_(kernel),
        scratch_(scratch),
        head_(head),
        queries_(queries),
        width_(round_up(kernel.head_dim, strip_rows)) {}

  void run(Range sequence) {
    std::fill_n(scratch_.outputs, queries_.size() * width_, 0.0F);
    const bool has_sink = !kernel_.sinks.empty();
    for (int64_t query = 0; query < queries_.size(); ++query) {
      // Finite, so that the difference of two maxima is never NaN.
      scratch_.maxima[query] =
          has_sink ? sink_of(kernel_, head_) : std::numeric_limits<float>::lowest();
      store(splat(0), scratch_.sums[query]);
      // A sink is the first score.
      if (has_sink) scratch_.sums[query][0] = 1;
    }
    const Side<Packed> queries =
        scratch_.queries.operands({head_of(kernel_.queries, kernel_.head_dim, head_, queries_)});
    Range seen = keys_seen_by(kernel_, queries_);
    seen.begin = std::max(seen.begin, sequence.begin);
    for (int64_t block = 0; block < divide_up(seen.size(), block_tokens); ++block) {
      attend_to(queries, block_of(seen, block_tokens, block), sequence.begin);
    }
    store_outputs();
  }

 private:
  void attend_to(Side<Packed> queries, Range block, int64_t origin) {
    const int64_t head_dim = kernel_.head_dim;
    const int64_t kv_head = head_ / (kernel_.queries.columns / kernel_.keys.columns);
    const Side<Packed> keys =
        scratch_.keys.strips({head_of(kernel_.keys, head_dim, kv_head, block)});
    const Side<Packed> values =
        scratch_.values.strips({head_of(kernel_.values, head_dim, kv_head, block), true});

    for (int64_t first = 0; first < queries_.size(); first += score_rows) {
      const Range rows = block_of(queries_, score_rows, first / score_rows);
      const Range seen = within(block, keys_seen_by(kernel_, rows));
      if (seen.empty()) continue;
      const Range columns = whole_strips(seen);
      multiply(product_of(queries.from_row(first), keys, {0, head_dim}, scratch_.scores[0],
                          block_tokens, false)
                   .from(0, columns.begin / strip_rows),
               rows.size(), columns.size() / strip_rows);
      // Each step is a loop of its own, so that the processor overlaps the rows.
      float maxima[score_rows];
      for (int64_t row = 0; row < rows.size(); ++row) {
        const Range token{rows.begin + row, rows.begin + row + 1};
        hide_unchosen_keys(token.begin, block, origin, scratch_.scores[row]);
        maxima[row] = scale_and_mask(scratch_.scores[row], columns,
                                     within(block, keys_seen_by(kernel_, token)));
      }
      for (int64_t row = 0; row < rows.size(); ++row) {
        raise_maximum(first + row, maxima[row]);
      }
      for (int64_t row = 0; row < rows.size(); ++row) {
        weigh(first + row, scratch_.scores[row], columns, scratch_.weights[row]);
      }
      multiply(product_of({scratch_.weights[0], block_tokens}, values, {columns.begin, seen.end},
                          scratch_.outputs + (first * width_), width_, true),
               rows.size(), width_ / strip_rows);
    }
  }

  // `origin` is the sequence's first token. With no window, a block starts a page's worth of it.
  void hide_unchosen_keys(int64_t token, Range block, int64_t origin, float* scores) const {
    if (kernel_.sparsity.is_dense_at(token - origin)) return;
    for (int64_t key = 0; key < block.size(); key += page_tokens) {
      const int64_t page = (block.begin + key - origin) / page_tokens;
      hide_unchosen(chosen_in_page(kernel_.sparsity, token, token - origin, page), scores + key);
    }
  }

  // Returns the largest score.
  float scale_and_mask(float* scores, Range columns, Range seen) const {
    const Vector scale = splat(kernel_.scale);
    const Vector hidden = splat(-std::numeric_limits<float>::infinity());
    Vector maximum = hidden;
    for (int64_t key = columns.begin; key < columns.end; key += lanes) {
      Vector score = hn::Mul(load(scores + key), scale);
      if (key < seen.begin || key + lanes > seen.end) {
        score = hn::IfThenElse(lanes_in(seen, key), score, hidden);
      }
      store(score, scores + key);
      maximum = hn::Max(maximum, score);
    }
    return hn::ReduceMax(floats, maximum);
  }

  void raise_maximum(int64_t query, float maximum) {
    const float previous = scratch_.maxima[query];
    if (maximum <= previous) return;
    scratch_.maxima[query] = maximum;
    if (previous == std::numeric_limits<float>::lowest()) return;
    const Vector factor = fast_exp(splat(previous - maximum));
    store(hn::Mul(load(scratch_.sums[query]), factor), scratch_.sums[query]);
    float* outputs = scratch_.outputs + (query * width_);
    for (int64_t index = 0; index < width_; index += lanes) {
      store(hn::Mul(load(outputs + index), factor), outputs + index);
    }
  }

  void weigh(int64_t query, const float* scores, Range columns, Packed* weights) {
    const Vector maximum = splat(scratch_.maxima[query]);
    Vector sum = load(scratch_.sums[query]);
    for (int64_t key = columns.begin; key < columns.end; key += lanes) {
      const Vector weight = fast_exp(hn::Sub(load(scores + key), maximum));
      sum = hn::Add(sum, weight);
      store(weight, weights + key);
    }
    store(sum, scratch_.sums[query]);
  }

  void store_outputs() const {
    const int64_t head_dim = kernel_.head_dim;
    for (int64_t query = 0; query < queries_.size(); ++query) {
      const int64_t token = queries_.begin + query;
      const float sum = hn::ReduceSum(floats, load(scratch_.sums[query]));
      kernel_.log_sums.row<float>(head_)[token] = scratch_.maxima[query] + std::log(sum);
      const Row output(kernel_.output, token, head_ * head_dim);
      const Vector scale = splat(1 / sum);
      for (int64_t index = 0; index < head_dim; index += lanes) {
        output.set(hn::Mul(load(scratch_.outputs + (query * width_) + index), scale), index,
                   head_dim - index);
      }
    }
  }

  const SelfAttention& kernel_;
  Scratch& scratch_;
  int64_t head_;
  Range queries_;
  int64_t width_;
};

template <class Packed>
void attend_in_blocks(const SelfAttention& kernel, KernelContext& context) {
  using Scratch = QueryBlockAttention<Packed>::Scratch;
  const int64_t heads = kernel.queries.columns / kernel.head_dim;
  const int64_t sequences = kernel.bounds.columns - 1;
  const int64_t blocks = divide_up(kernel.longest_sequence, block_tokens);
  context.for_each_with<Scratch>(blocks * sequences * heads, [&](int64_t task, Scratch& scratch) {
    const Range sequence = sequence_of(kernel, task / heads % sequences);
    // Later queries see more keys, so starting with them leaves the short tasks for the end.
    const Range queries = block_of(sequence, block_tokens, blocks - 1 - (task / heads / sequences));
    if (queries.empty()) return;
    QueryBlockAttention<Packed>(kernel, task % heads, queries, scratch).run(sequence);
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
