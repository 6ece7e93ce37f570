// The Attention kernel. A query takes the pages of keys in position order, with a running softmax.
// A key that it cannot see adds exactly nothing, so its result does not depend on the others in
// its block.
#if defined(SHARDLM_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_INL_H
#undef SHARDLM_CPU_ATTENTION_INL_H
#else
#define SHARDLM_CPU_ATTENTION_INL_H
#endif

#include <algorithm>
#include <limits>
#include <utility>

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
    const float* value = key + (shape.heads * shape.head_dim);
    for (int64_t index = 0; index < shape.padded_head_dim(); index += lanes) {
      const int64_t left = std::max<int64_t>(0, shape.head_dim - index);
      store(load(key + index, left), rounded_key + index);
      store(load(value + index, left), rounded_value + index);
    }

    const PageHead<Element> page(kernel.cache, slot / page_tokens, head);
    // Each stays in one lane of successive lines, or takes one place in each lane of a line.
    Element* key_lane = page.keys + strip_offset<Element>(position, 0, shape.padded_head_dim());
    Element* value_line = page.values + strip_offset<Element>(0, position, page_tokens);
    for (int64_t first = 0; first < shape.padded_head_dim(); first += strip_rows) {
#pragma GCC unroll 16
      for (int64_t index = 0; index < strip_rows; index += per_lane<Element>) {
        hwy::CopyBytes<lane_bytes>(rounded_key + first + index,
                                   key_lane + ((first + index) * strip_rows));
      }
#pragma GCC unroll 16
      for (int64_t index = 0; index < strip_rows; ++index) {
        value_line[(first * page_tokens) + (index * per_lane<Element>)] =
            rounded_value[first + index];
      }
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
    }
    store_outputs();
  }

 private:
  // Finite, so that a hidden key's distance from it is not NaN.
  static constexpr float no_score = std::numeric_limits<float>::lowest();
  // Weights may reach e to this power before they are all scaled down, which makes that rare.
  static constexpr float headroom = 5;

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
    std::fill_n(bases_, count_, no_score);
    std::fill_n(sums_[0], count_ * lanes, 0.0F);
    std::fill_n(outputs_, count_ * width_, 0.0F);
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
      const Range visible = visible_[query];
      if (visible.begin > first_position || visible.end < first_position + page_tokens) {
        hide_keys(query, {visible.begin - first_position, visible.end - first_position});
      }
    }
    weigh_keys();
    multiply(Product<Element>{weights_[0], page_tokens, page.values, page_tokens, round_up(keys, 2),
                              outputs_, width_, true, &lookahead_},
             count_, width_ / strip_rows);
  }

  void hide_keys(int64_t query, Range visible) {
    const auto place = [](int64_t key) HWY_ATTR {
      return splat(static_cast<float>(std::clamp<int64_t>(key, 0, page_tokens)));
    };
    const Vector begin = place(visible.begin);
    const Vector end = place(visible.end);
    Vector keys = hn::Iota(floats, 0);
    for (float* scores = scores_[query]; scores < scores_[query] + page_tokens; scores += lanes) {
      store(hn::IfThenElse(hn::And(hn::Ge(keys, begin), hn::Lt(keys, end)), load(scores),
                           splat(-std::numeric_limits<float>::infinity())),
            scores);
      keys = hn::Add(keys, splat(lanes));
    }
  }

  void weigh_keys() {
    const float scale = kernel_.scale;
    const Vector margin = splat(headroom / scale);
    for (int64_t query = 0, count = count_; query < count; ++query) {
      const float* scores = scores_[query];
      Vector highest = load(scores);
#pragma GCC unroll 16
      for (int64_t key = lanes; key < page_tokens; key += lanes) {
        highest = hn::Max(highest, load(scores + key));
      }
      Vector base = splat(bases_[query]);
      if (!hn::AllFalse(floats, hn::Gt(highest, hn::Add(base, margin)))) {
        base = hn::MaxOfLanes(floats, highest);
        raise_base(query, base);
      }
      Vector sum = load(sums_[query]);
#pragma GCC unroll 16
      for (int64_t key = 0; key < page_tokens; key += lanes) {
        const Vector distance = hn::Sub(load(scores + key), base);
        const Vector weight = std::is_same_v<Element, float>
                                  ? decay(hn::Mul(distance, splat(scale)))
                                  : rough_decay(distance, scale);
        sum = hn::Add(sum, weight);
        store(weight, weights_[query] + key);
      }
      store(sum, sums_[query]);
    }
  }

  HWY_INLINE void raise_base(int64_t query, Vector base) {
    const float earlier = std::exchange(bases_[query], hn::GetLane(base));
    if (earlier == no_score) return;
    const Vector factor = decay(hn::Mul(hn::Sub(splat(earlier), base), splat(kernel_.scale)));
    store(hn::Mul(load(sums_[query]), factor), sums_[query]);
    for (int64_t index = query * width_; index < (query + 1) * width_; index += lanes) {
      store(hn::Mul(load(outputs_ + index), factor), outputs_ + index);
    }
  }

  void store_outputs() const {
    for (int64_t query = 0; query < count_; ++query) {
      auto* target = head_of<Element>(kernel_.output, query);
      const Vector scale = splat(1 / hn::ReduceSum(floats, load(sums_[query])));
      for (int64_t index = 0; index < head_dim_; index += lanes) {
        store(hn::Mul(load(outputs_ + (query * width_) + index), scale), target + index,
              head_dim_ - index);
      }
    }
  }

  HWY_ALIGN Operand<Element> queries_[max_block_queries * max_head_dim];
  HWY_ALIGN float scores_[max_block_queries][page_tokens];
  HWY_ALIGN Operand<Element> weights_[max_block_queries][page_tokens];
  // For each query: the score that has a weight of 1, each lane's sum of weights, and the weighted
  // sum of values, in rows width_ apart.
  float bases_[max_block_queries];
  HWY_ALIGN float sums_[max_block_queries][lanes];
  HWY_ALIGN float outputs_[max_block_queries * max_head_dim];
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
