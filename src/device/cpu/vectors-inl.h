// Vectors of f32, and the loops over one row that the kernels share. A row's tail is a partial
// vector, never a scalar loop, so an element is rounded alike wherever it stands.
#if defined(SHARDLM_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_VECTORS_INL_H
#undef SHARDLM_CPU_VECTORS_INL_H
#else
#define SHARDLM_CPU_VECTORS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cmath>
#include <type_traits>

#include "device/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Bf16 = hwy::bfloat16_t;
using Floats = hn::CappedTag<float, strip_rows>;
using Vector = hn::Vec<Floats>;
constexpr Floats floats;
constexpr int64_t lanes = hn::MaxLanes(floats);

HWY_INLINE Vector splat(float value) {
  return hn::Set(floats, value);
}

// Lanes from `count` on read as zero, and are not written.
template <class Element>
HWY_INLINE Vector load(const Element* source, int64_t count = lanes) {
  const hn::Rebind<Element, Floats> elements;
  const auto loaded =
      count >= lanes ? hn::LoadU(elements, source) : hn::LoadN(elements, source, count);
  if constexpr (std::is_same_v<Element, float>) {
    return loaded;
  } else {
    return hn::PromoteTo(floats, loaded);
  }
}

template <class Element>
HWY_INLINE void store(Vector vector, Element* target, int64_t count = lanes) {
  const hn::Rebind<Element, Floats> elements;
  hn::Vec<decltype(elements)> stored;
  if constexpr (std::is_same_v<Element, float>) {
    stored = vector;
  } else {
    stored = hn::DemoteTo(elements, vector);
  }
  if (count >= lanes) {
    hn::StoreU(stored, elements, target);
  } else {
    hn::StoreN(stored, elements, target, count);
  }
}

template <class Source, class Target>
void convert(const Source* source, int64_t count, Target* target) {
  for (int64_t index = 0; index < count; index += lanes) {
    store(load(source + index, count - index), target + index, count - index);
  }
}

// exp(x) for x <= 0. Results near the subnormal range become zero, as those are slow to multiply.
// NaN stays NaN, which Highway's Exp alone would hide.
HWY_INLINE Vector decay(Vector exponent) {
  const Vector floor = splat(-64);
  return hn::IfThenElse(hn::Ge(exponent, floor), hn::Exp(floats, hn::Max(exponent, floor)),
                        hn::IfThenZeroElse(hn::Lt(exponent, floor), exponent));
}

// `target` may be `source`.
template <class Target>
void normalize(const Norm& norm, const float* source, int64_t count, Target* target) {
  Vector mean = splat(0);
  if (norm.kind == NormKind::layer) {
    for (int64_t index = 0; index < count; index += lanes) {
      mean = hn::Add(mean, load(source + index, count - index));
    }
    mean = splat(hn::ReduceSum(floats, mean) / static_cast<float>(count));
  }
  Vector squares = splat(0);
  for (int64_t index = 0; index < count; index += lanes) {
    const Vector centered = hn::IfThenElseZero(hn::FirstN(floats, std::min(lanes, count - index)),
                                               hn::Sub(load(source + index, count - index), mean));
    squares = hn::MulAdd(centered, centered, squares);
  }
  const float variance = hn::ReduceSum(floats, squares) / static_cast<float>(count);
  const Vector scale = splat(1 / std::sqrt(variance + norm.epsilon));
  for (int64_t index = 0; index < count; index += lanes) {
    const int64_t left = count - index;
    Vector value = hn::Mul(hn::Sub(load(source + index, left), mean), scale);
    value = hn::Mul(value, load(norm.weight.row<float>(0) + index, left));
    if (!norm.bias.empty()) value = hn::Add(value, load(norm.bias.row<float>(0) + index, left));
    store(value, target + index, left);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
