// The Attention kernel. Each page of keys yields a maximum, a sum and an output of its own, and
// these fold in position order. A page that a query cannot see folds in as exactly nothing, so a
// query's result does not depend on the others in its block.
#if defined(SHARDLM_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_INL_H
#undef SHARDLM_CPU_ATTENTION_INL_H
#else
#define SHARDLM_CPU_ATTENTION_INL_H
#endif

#include <algorithm>
#include <limits>

#include "device/cpu/product-inl.h"
#include "device/cpu/simd_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

inline void position_head(const Attention& kernel, const Norm& norm, int64_t token, float* head) {
  if (norm.kind != NormKind::none) normalize(norm, head, kernel.cache.shape.head_dim, head);
  if (kernel.rotation.empty()) return;
  rotate(kernel.rotation.row<float>(token), kernel.rotation.columns / 2, 1, head);
}

template <class Element>
void store_token(const Attention& kernel, int64_t token) {
  const KvShape shape = kernel.cache.shape;
  float* queries = kernel.qkv.row<float>(token);
  for (int64_t head = 0; head < kernel.query_heads; ++head) {
    position_head(kernel, kernel.query_norm, token, queries + (head * shape.head_dim));
  }

  const int64_t slot = kernel.batch.slots.row<int32_t>(0)[token];
  const int64_t position = slot % page_tokens;
  for (int64_t head = 0; head < shape.heads; ++head) {
    float* key = queries + ((kernel.query_heads + head) * shape.head_dim);
    position_head(kernel, kernel.key_norm, token, key);
    Element rounded_key[max_head_dim];
    Element rounded_value[max_head_dim];
    convert(key, shape.head_dim, rounded_key);
    convert(key + (shape.heads * shape.head_dim), shape.head_dim, rounded_value);

    const PageHead<Element> page(kernel.cache, slot / page_tokens, head);
    for (int64_t index = 0; index < shape.head_dim; ++index) {
      page.keys[strip_offset<Element>(position, index, shape.padded_head_dim())] =
          rounded_key[index];
      page.values[strip_offset<Element>(index, position, page_tokens)] = rounded_value[index];
    }
  }
}

inline void store_keys_and_values(const Attention& kernel, Range tokens) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (kernel.cache.shape.dtype == DType::f32) {
      store_token<float>(kernel, token);
    } else {
      store_token<Bf16>(kernel, token);
    }
  }
}

template <class Element>
class BlockAttention {
 public:
  BlockAttention(const Attention& kernel, const QueryBlock& block)
      : kernel_(kernel),
        block_(block),
        count_(block.queries.size()),
        head_dim_(kernel.cache.shape.head_dim),
        width_(kernel.cache.shape.padded_head_dim()) {}

  void run() {
    load_queries();
    const int32_t* pages = kernel_.batch.pages.row<int32_t>(0) + block_.run.first_page;
    const int64_t end = visible_[count_ - 1].end;
    for (int64_t page = visible_[0].begin / page_tokens; page * page_tokens < end; ++page) {
      lookahead_ = (page + 1) * page_tokens < end ? look_ahead_to(pages[page + 1]) : Lookahead();
      attend_to_page({kernel_.cache, pages[page], block_.kv_head}, page * page_tokens,
                     std::min(page_tokens, end - (page * page_tokens)));
      fold_page();
    }
    store_outputs();
  }

 private:
  // Finite, so that the difference of two maxima is never NaN.
  static constexpr float no_score = std::numeric_limits<float>::lowest();

  // What some keys amount to, for each query. Rows of `outputs` are width_ apart.
  struct Partial {
    HWY_ALIGN float maxima[max_block_queries];
    HWY_ALIGN float sums[max_block_queries];
    HWY_ALIGN float outputs[max_block_queries * max_head_dim];
  };

  int64_t offset_in_run(int64_t query) const {
    return (block_.queries.begin + query) / block_.query_heads.size();
  }

  template <class Value>
  Value* head_of(const Tensor& tensor, int64_t query) const {
    const int64_t head =
        block_.query_heads.begin + ((block_.queries.begin + query) % block_.query_heads.size());
    return tensor.row<Value>(block_.run.first_token + offset_in_run(query)) + (head * head_dim_);
  }

  void load_queries() {
    for (int64_t query = 0; query < count_; ++query) {
      Operand<Element>* operands = queries_ + (query * width_);
      convert(head_of<float>(kernel_.qkv, query), head_dim_, operands);
      std::fill(operands + head_dim_, operands + width_, Operand<Element>{});
      const int64_t end = block_.run.position + offset_in_run(query) + 1;
      visible_[query] = {kernel_.window > 0 ? std::max<int64_t>(0, end - kernel_.window) : 0, end};
    }
    std::fill_n(total_.maxima, count_, no_score);
    std::fill_n(total_.sums, count_, 0.0F);
    std::fill_n(total_.outputs, count_ * width_, 0.0F);
  }

  Lookahead look_ahead_to(int32_t page) const {
    const PageHead<Element> head(kernel_.cache, page, block_.kv_head);
    const int64_t bytes = 2 * page_tokens * width_ * int64_t{sizeof(Element)} / panel_strips;
    return {reinterpret_cast<const std::byte*>(head.keys), panel_strips, bytes, bytes,
            fetches_in_product(count_, bytes)};
  }

  void attend_to_page(const PageHead<Element>& page, int64_t first_position, int64_t keys) {
    const int64_t key_strips = divide_up(keys, strip_rows);
    multiply(Product<Element>{queries_, width_, page.keys, width_, width_, scores_[0], page_tokens, false, &lookahead_},
             count_, key_strips);
    for (int64_t query = 0; query < count_; ++query) {
      weigh_keys(query, key_strips * strip_rows,
                 {visible_[query].begin - first_position, visible_[query].end - first_position});
    }
    multiply(Product<Element>{weights_[0], page_tokens, page.values, page_tokens, round_up(keys, 2),
                              page_.outputs, width_, false, &lookahead_},
             count_, width_ / strip_rows);
  }

  void weigh_keys(int64_t query, int64_t keys, Range visible) {
    float* scores = scores_[query];
    const float hidden = -std::numeric_limits<float>::infinity();
    std::fill(scores, scores + std::clamp<int64_t>(visible.begin, 0, keys), hidden);
    std::fill(scores + std::clamp<int64_t>(visible.end, 0, keys), scores + keys, hidden);

    const Vector scale = splat(kernel_.scale);
    Vector maximum = splat(no_score);
    for (int64_t key = 0; key < keys; key += lanes) {
      maximum = hn::Max(maximum, hn::Mul(load(scores + key), scale));
    }
    maximum = hn::MaxOfLanes(floats, maximum);
    Vector sum = splat(0);
    for (int64_t key = 0; key < keys; key += lanes) {
      const Vector weight = decay(hn::Sub(hn::Mul(load(scores + key), scale), maximum));
      sum = hn::Add(sum, weight);
      store(weight, weights_[query] + key);
    }
    page_.maxima[query] = hn::GetLane(maximum);
    page_.sums[query] = hn::ReduceSum(floats, sum);
  }

  void fold_page() {
    HWY_ALIGN float total_factors[max_block_queries];
    HWY_ALIGN float page_factors[max_block_queries];
    for (int64_t query = 0; query < count_; query += lanes) {
      const int64_t left = count_ - query;
      const Vector total_maximum = load(total_.maxima + query, left);
      const Vector page_maximum = load(page_.maxima + query, left);
      const Vector maximum = hn::Max(total_maximum, page_maximum);
      store(maximum, total_.maxima + query);
      store(decay(hn::Sub(total_maximum, maximum)), total_factors + query);
      store(decay(hn::Sub(page_maximum, maximum)), page_factors + query);
    }
    for (int64_t query = 0; query < count_; ++query) {
      total_.sums[query] =
          (total_.sums[query] * total_factors[query]) + (page_.sums[query] * page_factors[query]);
      const Vector total_factor = splat(total_factors[query]);
      const Vector page_factor = splat(page_factors[query]);
      for (int64_t index = query * width_; index < (query + 1) * width_; index += lanes) {
        store(hn::MulAdd(load(page_.outputs + index), page_factor,
                         hn::Mul(load(total_.outputs + index), total_factor)),
              total_.outputs + index);
      }
    }
  }

  void store_outputs() const {
    for (int64_t query = 0; query < count_; ++query) {
      auto* target = head_of<Element>(kernel_.output, query);
      const Vector scale = splat(1 / total_.sums[query]);
      for (int64_t index = 0; index < head_dim_; index += lanes) {
        store(hn::Mul(load(total_.outputs + (query * width_) + index), scale), target + index,
              head_dim_ - index);
      }
    }
  }

  HWY_ALIGN Operand<Element> queries_[max_block_queries * max_head_dim];
  HWY_ALIGN float scores_[max_block_queries][page_tokens];
  HWY_ALIGN Operand<Element> weights_[max_block_queries][page_tokens];
  Partial page_;
  Partial total_;
  Range visible_[max_block_queries];
  Lookahead lookahead_;
  const Attention& kernel_;
  const QueryBlock& block_;
  int64_t count_;
  int64_t head_dim_;
  int64_t width_;
};

inline void attend(const Attention& kernel, const QueryBlock& block) {
  if (kernel.cache.shape.dtype == DType::f32) {
    BlockAttention<float>(kernel, block).run();
  } else {
    BlockAttention<Bf16>(kernel, block).run();
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
