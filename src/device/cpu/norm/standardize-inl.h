// The norm of one row, for the kernels that have one as a step.
#if defined(SHARDLM_CPU_NORM_STANDARDIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_NORM_STANDARDIZE_INL_H
#undef SHARDLM_CPU_NORM_STANDARDIZE_INL_H
#else
#define SHARDLM_CPU_NORM_STANDARDIZE_INL_H
#endif

#include <cmath>

#include "device/cpu/vectors-inl.h"
#include "device/ops/norm.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// What a norm does to a row ahead of its weight and bias.
struct Standardizer {
  float mean = 0;
  float scale = 1;

  HWY_INLINE Vector operator()(Vector value) const {
    return hn::Mul(hn::Sub(value, splat(mean)), splat(scale));
  }
};

template <class Source>
Standardizer standardizer_of(const Norm& norm, const Source* source, int64_t count) {
  float mean = 0;
  if (norm.kind == NormKind::layer) {
    Vector sum = splat(0);
    for (int64_t index = 0; index < count; index += lanes) {
      sum = hn::Add(sum, load(source + index, count - index));
    }
    mean = hn::ReduceSum(floats, sum) / static_cast<float>(count);
  }
  Vector squares = splat(0);
  for (int64_t index = 0; index < count; index += lanes) {
    const Vector centered = hn::IfThenElseZero(
        first_lanes(count - index), hn::Sub(load(source + index, count - index), splat(mean)));
    squares = hn::MulAdd(centered, centered, squares);
  }
  const float variance = hn::ReduceSum(floats, squares) / static_cast<float>(count);
  return {mean, 1 / std::sqrt(variance + norm.epsilon)};
}

// `target` may be `source`.
template <class Source, class Target>
void normalize(const Norm& norm, const Source* source, int64_t count, Target* target) {
  const Standardizer standardize = standardizer_of(norm, source, count);
  const float* weight = norm.weight.row<float>(0);
  const float* bias = norm.bias.empty() ? nullptr : norm.bias.row<float>(0);
  for (int64_t index = 0; index < count; index += lanes) {
    const int64_t left = count - index;
    Vector value = hn::Mul(standardize(load(source + index, left)), load(weight + index, left));
    if (bias != nullptr) value = hn::Add(value, load(bias + index, left));
    store(value, target + index, left);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
