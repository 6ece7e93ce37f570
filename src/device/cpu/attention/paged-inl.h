// Attention's second pass. Each segment of keys yields a partial result, by an online softmax over
// its pages, and those fold in position order. A key that a query cannot see adds exactly nothing,
// so its result does not depend on the others in its block.
#if defined(SHARDLM_CPU_ATTENTION_PAGED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_PAGED_INL_H
#undef SHARDLM_CPU_ATTENTION_PAGED_INL_H
#else
#define SHARDLM_CPU_ATTENTION_PAGED_INL_H
#endif

#include <algorithm>
#include <limits>
#include <utility>

#include "device/cpu/attention/byte_cache-inl.h"
#include "device/cpu/attention/chosen-inl.h"
#include "device/cpu/attention/partials-inl.h"
#include "device/cpu/matmul/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// A block's two products with a page of f32 or bf16.
template <class Stored>
class PageProducts {
 public:
  using Element = Stored;

  PageProducts(const KvShape& shape, int64_t queries)
      : head_dim_(shape.head_dim), count_(queries), width_(shape.padded_head_dim()) {}

  void set_query(int64_t query, const float* head) {
    for (int64_t index = 0; index < width_; index += lanes) {
      store(load(head + index, std::max<int64_t>(0, head_dim_ - index)),
            queries_ + (query * width_) + index);
    }
  }

  void score(const PageHead<Element>& head, int64_t keys, float* scores, Lookahead& ahead) const {
    multiply(Product<Element>{queries_, width_, head.keys, width_, width_, scores, page_tokens,
                              false, &ahead},
             count_, divide_up(keys, strip_rows));
  }

  Operand<Element>* weights(int64_t query) { return weights_[query]; }

  void add_values(const PageHead<Element>& head, int64_t keys, const Partials& partials,
                  bool accumulate, Lookahead& ahead) {
    multiply(Product<Element>{weights_[0], page_tokens, head.values, page_tokens, round_up(keys, 2),
                              partials.values(0), partials.stride(), accumulate, &ahead},
             count_, width_ / strip_rows);
  }

 private:
  HWY_ALIGN Operand<Element> queries_[max_block_queries * max_head_dim];
  HWY_ALIGN Operand<Element> weights_[max_block_queries][page_tokens];
  int64_t head_dim_;
  int64_t count_;
  int64_t width_;
};

template <class Products>
class BlockAttention {
 public:
  using Element = Products::Element;

  BlockAttention(const Attention& kernel, const QueryBlock& block)
      : products_(kernel.cache.shape, block.queries.size()),
        kernel_(kernel),
        block_(block),
        count_(block.queries.size()),
        width_(kernel.cache.shape.padded_head_dim()) {
    const Partials places(kernel, block, nullptr);
    for (int64_t query = 0; query < count_; ++query) {
      products_.set_query(query, places.head_of<float>(kernel.qkv, query));
      const int64_t end = block.run.position + places.offset_in_run(query) + 1;
      visible_[query] = {kernel.window > 0 ? std::max<int64_t>(0, end - kernel.window) : 0, end};
    }
  }

  void attend(int64_t segment, const Partials& partials) {
    std::fill_n(bases_, count_, no_score);
    std::fill_n(sums_[0], count_ * lanes, 0.0F);
    const int32_t* pages = kernel_.batch.pages.row<int32_t>(0) + block_.run.first_page;
    const int64_t end = visible_[count_ - 1].end;
    const int64_t first_page = std::max(visible_[0].begin, segment * segment_tokens) / page_tokens;
    const int64_t end_page = divide_up(std::min(end, (segment + 1) * segment_tokens), page_tokens);
    for (int64_t page = first_page; page < end_page; ++page) {
      const PageHead<Element> head(kernel_.cache, pages[page], block_.kv_head);
      const int64_t keys = std::min(page_tokens, end - (page * page_tokens));
      Lookahead ahead =
          (page + 1) * page_tokens < end ? look_ahead_to(pages[page + 1]) : Lookahead();
      products_.score(head, keys, scores_[0], ahead);
      hide_keys(page * page_tokens);
      if (!kernel_.sparsity.is_dense_at(end - 1)) hide_unchosen_keys(page);
      weigh_keys(partials);
      products_.add_values(head, keys, partials, page > first_page, ahead);
    }
    for (int64_t query = 0; query < count_; ++query) {
      partials.weight(query) = hn::ReduceSum(floats, load(sums_[query]));
      partials.base(query) = bases_[query];
    }
  }

 private:
  // Weights may reach e to this power before they are all scaled down, which makes that rare.
  static constexpr float headroom = 5;

  Lookahead look_ahead_to(int32_t page) const {
    const PageHead<Element> head(kernel_.cache, page, block_.kv_head);
    const int64_t bytes = kernel_.cache.shape.head_bytes() / panel_strips;
    return {reinterpret_cast<const std::byte*>(head.keys), panel_strips, bytes, bytes,
            fetches_in_product<Element>(count_, bytes)};
  }

  void hide_keys(int64_t page_start) {
    if (visible_[count_ - 1].begin <= page_start && visible_[0].end >= page_start + page_tokens) {
      return;
    }
    const auto place = [page_start](int64_t position) HWY_ATTR {
      return splat(static_cast<float>(std::clamp<int64_t>(position - page_start, 0, page_tokens)));
    };
    for (int64_t query = 0; query < count_; ++query) {
      const Vector begin = place(visible_[query].begin);
      const Vector end = place(visible_[query].end);
      Vector keys = hn::Iota(floats, 0);
      for (int64_t key = 0; key < page_tokens; key += lanes, keys = hn::Add(keys, splat(lanes))) {
        const auto is_visible = hn::And(hn::Ge(keys, begin), hn::Lt(keys, end));
        store(hn::IfThenElse(is_visible, load(scores_[query] + key),
                             splat(-std::numeric_limits<float>::infinity())),
              scores_[query] + key);
      }
    }
  }

  void hide_unchosen_keys(int64_t page) {
    uint64_t chosen = 0;
    for (int64_t query = 0; query < count_; ++query) {
      if (query == 0 || visible_[query] != visible_[query - 1]) {
        const int64_t position = visible_[query].end - 1;
        const int64_t token = block_.run.first_token + position - block_.run.position;
        chosen = chosen_in_page(kernel_.sparsity, token, position, page);
      }
      hide_unchosen(chosen, scores_[query]);
    }
  }

  void weigh_keys(const Partials& partials) {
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
        raise_base(query, base, partials);
      }
      Vector sum = load(sums_[query]);
#pragma GCC unroll 16
      for (int64_t key = 0; key < page_tokens; key += lanes) {
        const Vector distance = hn::Sub(load(scores + key), base);
        const Vector weight = std::is_same_v<Element, float>
                                  ? fast_exp(hn::Mul(distance, splat(scale)))
                                  : rough_exp(distance, scale);
        sum = hn::Add(sum, weight);
        store(weight, products_.weights(query) + key);
      }
      store(sum, sums_[query]);
    }
  }

  HWY_INLINE void raise_base(int64_t query, Vector base, const Partials& partials) {
    const float earlier = std::exchange(bases_[query], hn::GetLane(base));
    if (earlier == no_score) return;
    const Vector factor = partials.rescaling(splat(earlier), base);
    store(hn::Mul(load(sums_[query]), factor), sums_[query]);
    float* values = partials.values(query);
    for (int64_t index = 0; index < width_; index += lanes) {
      store(hn::Mul(load(values + index), factor), values + index);
    }
  }

  Products products_;
  HWY_ALIGN float scores_[max_block_queries][page_tokens];
  // Each lane has its own sum of weights until the segment ends.
  HWY_ALIGN float sums_[max_block_queries][lanes];
  float bases_[max_block_queries];
  Range visible_[max_block_queries];
  const Attention& kernel_;
  const QueryBlock& block_;
  int64_t count_;
  int64_t width_;
};

template <class Products>
void attend_as(const Attention& kernel, const QueryBlock& block) {
  HWY_ALIGN float space[2][max_block_queries * partial_floats({.head_dim = max_head_dim})];
  const Partials total(kernel, block, space[0]);
  const Partials latest(kernel, block, space[1]);
  BlockAttention<Products> attention(kernel, block);
  const Range segments = visible_segments(kernel, block);
  attention.attend(segments.begin, total);
  for (int64_t segment = segments.begin + 1; segment < segments.end; ++segment) {
    attention.attend(segment, latest);
    total.fold_in(latest);
  }
  total.store_outputs();
}

template <class Call>
HWY_INLINE void with_products_for(DType cache, const Call& call) {
  if (cache == DType::f32) return call.template operator()<PageProducts<float>>();
  if (cache == DType::bf16) return call.template operator()<PageProducts<Bf16>>();
  call.template operator()<BytePageProducts>();
}

inline void attend(const Attention& kernel, const QueryBlock& block) {
  with_products_for(kernel.cache.shape.dtype,
                    [&]<class Products>() HWY_ATTR { attend_as<Products>(kernel, block); });
}

// The same in two steps: the queries' partial results for each visible segment, and then their
// outputs from all those, which lie one after another.
inline void attend_to_segment(const Attention& kernel, const QueryBlock& block, int64_t segment,
                              float* partials) {
  with_products_for(kernel.cache.shape.dtype, [&]<class Products>() HWY_ATTR {
    BlockAttention<Products>(kernel, block).attend(segment, {kernel, block, partials});
  });
}

inline void combine_partials(const Attention& kernel, const QueryBlock& block, float* partials) {
  const Partials total(kernel, block, partials);
  for (int64_t index = 1; index < visible_segments(kernel, block).size(); ++index) {
    total.fold_in({kernel, block, total.values(index * total.count())});
  }
  total.store_outputs();
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
