// The partial results of an online softmax: what some keys amount to for each query of a block, in
// a form that folds with other keys'.
#if defined(SHARDLM_CPU_ATTENTION_PARTIALS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_PARTIALS_INL_H
#undef SHARDLM_CPU_ATTENTION_PARTIALS_INL_H
#else
#define SHARDLM_CPU_ATTENTION_PARTIALS_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <limits>

#include "device/cpu/attention/tasks.h"
#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Finite, so that a hidden key's distance from it is not NaN.
constexpr float no_score = std::numeric_limits<float>::lowest();

class Partials {
 public:
  Partials(const Attention& kernel, const QueryBlock& block, float* data)
      : kernel_(kernel), block_(block), data_(data), width_(kernel.cache.shape.padded_head_dim()) {}

  int64_t count() const { return block_.queries.size(); }
  int64_t stride() const { return partial_floats(kernel_.cache.shape); }
  // The weighted sum of values, the sum of weights, and the score that has a weight of 1.
  float* values(int64_t query) const { return data_ + (query * stride()); }
  float& weight(int64_t query) const { return values(query)[width_]; }
  float& base(int64_t query) const { return values(query)[width_ + 1]; }

  int64_t offset_in_run(int64_t query) const {
    return (block_.queries.begin + query) / block_.query_heads.size();
  }

  template <class Value>
  Value* head_of(const Tensor& tensor, int64_t query) const {
    return tensor.row<Value>(block_.run.first_token + offset_in_run(query)) +
           (head_number(query) * kernel_.cache.shape.head_dim);
  }

  Vector rescaling(Vector earlier_base, Vector base) const {
    return fast_exp(hn::Mul(hn::Sub(earlier_base, base), splat(kernel_.scale)));
  }

  void fold_in(const Partials& later) const {
    for (int64_t query = 0; query < count(); ++query) {
      const float higher = std::max(base(query), later.base(query));
      const Vector own_factor = rescaling(splat(base(query)), splat(higher));
      const Vector later_factor = rescaling(splat(later.base(query)), splat(higher));
      base(query) = higher;
      weight(query) = (weight(query) * hn::GetLane(own_factor)) +
                      (later.weight(query) * hn::GetLane(later_factor));
      float* own = values(query);
      const float* added = later.values(query);
      for (int64_t index = 0, width = width_; index < width; index += lanes) {
        store(hn::MulAdd(load(added + index), later_factor, hn::Mul(load(own + index), own_factor)),
              own + index);
      }
    }
  }

  void store_outputs() const {
    kernel_.output.dtype == DType::f32 ? store_outputs_as<float>() : store_outputs_as<Bf16>();
  }

 private:
  int64_t head_number(int64_t query) const {
    return block_.query_heads.begin + ((block_.queries.begin + query) % block_.query_heads.size());
  }

  // What turns the weighted sum of values into the output.
  float normalizer(int64_t query) const {
    if (kernel_.sinks.empty()) return 1 / weight(query);
    const float sink = kernel_.sinks.row<float>(0)[head_number(query)];
    const float lead = sink - (base(query) * kernel_.scale);
    const float small = hn::GetLane(fast_exp(splat(-std::abs(lead))));
    return lead > 0 ? small / ((weight(query) * small) + 1) : 1 / (weight(query) + small);
  }

  template <class Element>
  void store_outputs_as() const {
    const int64_t head_dim = kernel_.cache.shape.head_dim;
    for (int64_t query = 0; query < count(); ++query) {
      auto* target = head_of<Element>(kernel_.output, query);
      const float* source = values(query);
      const Vector scale = splat(normalizer(query));
      for (int64_t index = 0; index < head_dim; index += lanes) {
        store(hn::Mul(load(source + index), scale), target + index, head_dim - index);
      }
    }
  }

  const Attention& kernel_;
  const QueryBlock& block_;
  float* data_;
  int64_t width_;
};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
