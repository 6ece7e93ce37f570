// Vectors of f32, and the loops over one row that the kernels share. A row's tail is a partial
// vector, never a scalar loop, so an element is rounded alike wherever it stands.
#if defined(SHARDLM_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_VECTORS_INL_H
#undef SHARDLM_CPU_VECTORS_INL_H
#else
#define SHARDLM_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <numbers>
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

// exp(x) for x up to 64, within 3e-7 of its size. Results near the subnormal range
// become zero, as those are slow to multiply. NaN stays NaN.
HWY_INLINE Vector decay(Vector exponent) {
  const auto vanishes = hn::Lt(exponent, splat(-64));
  exponent = hn::IfThenZeroElse(vanishes, exponent);
  // Adding this rounds to a whole number, and leaves that power of two's exponent in the low bits.
  const Vector shifter = splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(exponent, splat(std::numbers::log2e_v<float>), shifter);
  const Vector whole = hn::Sub(shifted, shifter);
  // The first part of log(2) is so short that its multiples are exact.
  constexpr float short_log = 0x1.63p-1F;
  constexpr auto rest_of_log = static_cast<float>(std::numbers::ln2 - short_log);
  const Vector rest =
      hn::NegMulAdd(whole, splat(rest_of_log), hn::NegMulAdd(whole, splat(short_log), exponent));
  Vector series = splat(1.0F / 720);
#pragma GCC unroll 6
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, splat(term));
  }
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted));
  return hn::IfThenZeroElse(vanishes, hn::Mul(series, hn::BitCast(floats, power)));
}

// decay(factor * exponent) within 1e-4 of its size, for what goes on to meet bf16. `factor` is
// positive.
HWY_INLINE Vector rough_decay(Vector exponent, float factor) {
  const Vector shifter = splat(0x1.8p23F + 127);
  const Vector to_binary = splat(factor * std::numbers::log2e_v<float>);
  const Vector shifted = hn::MulAdd(exponent, to_binary, shifter);
  const Vector rest = hn::MulSub(exponent, to_binary, hn::Sub(shifted, shifter));
  // Fitted to 2^rest for the least greatest relative error.
  Vector series = splat(0.0551716F);
#pragma GCC unroll 3
  for (const float term : {0.2426114F, 0.6932610F, 0.9999281F}) {
    series = hn::MulAdd(series, rest, splat(term));
  }
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted));
  return hn::IfThenZeroElse(hn::Lt(exponent, splat(-64 / factor)),
                            hn::Mul(series, hn::BitCast(floats, power)));
}

HWY_INLINE auto first_lanes(int64_t count) {
  return hn::FirstN(floats, std::min(lanes, count));
}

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

// Turns a head by a row of RopeAngles' output, or with a `direction` of -1 turns it back.
template <class Element>
void rotate(const float* rotation, int64_t pairs, float direction, Element* head) {
  for (int64_t index = 0; index < pairs; index += lanes) {
    const int64_t left = pairs - index;
    const Vector cosine = load(rotation + index, left);
    const Vector sine = hn::Mul(load(rotation + pairs + index, left), splat(direction));
    const Vector first = load(head + index, left);
    const Vector second = load(head + pairs + index, left);
    store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), head + index, left);
    store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), head + pairs + index, left);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
