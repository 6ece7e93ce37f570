// What the instruction set can do, and vectors of f32. A row's tail is a partial vector, never a
// scalar loop, so an element is rounded alike wherever it stands.
#if defined(SHARDLM_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_VECTORS_INL_H
#undef SHARDLM_CPU_VECTORS_INL_H
#else
#define SHARDLM_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <numbers>
#include <type_traits>

#include "device/storage.h"
#include "device/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Bf16 = hwy::bfloat16_t;
using Floats = hn::CappedTag<float, strip_rows>;
using Vector = hn::Vec<Floats>;
constexpr Floats floats;
constexpr int64_t lanes = hn::MaxLanes(floats);

// Kernels choose by these, and never by the target. The first two and `lanes` make the Arithmetic.
constexpr bool has_fma = HWY_NATIVE_FMA;
constexpr bool has_bf16_dots = HWY_NATIVE_DOT_BF16;
constexpr int vector_registers = HWY_ARCH_X86 && lanes < 16 ? 16 : 32;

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

// exp(x) for x up to 64, within 3e-7 of its size. Results near the subnormal range
// become zero, as those are slow to multiply. NaN stays NaN.
HWY_INLINE Vector fast_exp(Vector exponent) {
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

// fast_exp(factor * exponent) within 1e-4 of its size, for what goes on to meet bf16. `factor` is
// positive.
HWY_INLINE Vector rough_exp(Vector exponent, float factor) {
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

// A row of f32 or bf16, whichever its tensor holds. The choice is a branch that is always foreseen.
class Row {
 public:
  Row(const Tensor& tensor, int64_t row, int64_t first_column = 0)
      : data_(tensor.row(row) + (first_column * size_of(tensor.dtype))),
        is_f32_(tensor.dtype == DType::f32) {}

  // As with load and store, `count` is how many elements are left from `index` on.
  HWY_INLINE Vector get(int64_t index, int64_t count) const {
    return is_f32_ ? load(as<float>() + index, count) : load(as<Bf16>() + index, count);
  }

  HWY_INLINE void set(Vector value, int64_t index, int64_t count) const {
    if (is_f32_) {
      store(value, as<float>() + index, count);
    } else {
      store(value, as<Bf16>() + index, count);
    }
  }

  // Replaces this row's first `count` elements with those of `source`, or adds those to them.
  void take(Row source, int64_t count, bool accumulate, float scale = 1) const {
    const Row target = *this;
    for (int64_t index = 0; index < count; index += lanes) {
      const int64_t left = count - index;
      const Vector value = hn::Mul(source.get(index, left), splat(scale));
      target.set(accumulate ? hn::Add(target.get(index, left), value) : value, index, left);
    }
  }

 private:
  template <class Element>
  Element* as() const {
    return reinterpret_cast<Element*>(data_);
  }

  std::byte* data_;
  bool is_f32_;
};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
