// The activations, and their derivatives.
#if defined(SHARDLM_CPU_ACTIVATION_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ACTIVATION_FUNCTIONS_INL_H
#undef SHARDLM_CPU_ACTIVATION_FUNCTIONS_INL_H
#else
#define SHARDLM_CPU_ACTIVATION_FUNCTIONS_INL_H
#endif

#include <numbers>

#include "device/cpu/vectors-inl.h"
#include "device/ops/activation.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// (1 + tanh(x)) / 2 is sigmoid(2x), so gelu_tanh is x * sigmoid(x * (linear + cubic * x^2)).
constexpr float gelu_linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
constexpr float gelu_cubic = 0.044715F * gelu_linear;

HWY_INLINE Vector gelu_argument(Vector value) {
  return hn::Mul(value, hn::MulAdd(hn::Mul(value, value), splat(gelu_cubic), splat(gelu_linear)));
}

// value * sigmoid(argument)
HWY_INLINE Vector times_sigmoid(Vector value, Vector argument) {
  const Vector small = fast_exp(hn::Neg(hn::Abs(argument)));
  return hn::Div(hn::IfNegativeThenElse(argument, hn::Mul(value, small), value),
                 hn::Add(splat(1), small));
}

// exp(-value^2 / 2)
HWY_INLINE Vector bell(Vector value) {
  return fast_exp(hn::Mul(hn::Mul(value, value), splat(-0.5F)));
}

// Phi(value), by Abramowitz and Stegun's formula 7.1.26 for erfc (error under 1.5e-7).
HWY_INLINE Vector normal_share(Vector value) {
  const Vector distance = hn::Mul(hn::Abs(value), splat(std::numbers::sqrt2_v<float> / 2));
  const Vector ratio = hn::Div(splat(1), hn::MulAdd(distance, splat(0.3275911F), splat(1)));
  Vector series = splat(1.061405429F);
#pragma GCC unroll 5
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.0F}) {
    series = hn::MulAdd(series, ratio, splat(term));
  }
  const Vector tail = hn::Mul(hn::Mul(series, splat(0.5F)), bell(value));
  return hn::IfNegativeThenElse(value, tail, hn::Sub(splat(1), tail));
}

// Unlike Min, it lets NaN pass on every processor.
HWY_INLINE Vector capped(Vector value) {
  return hn::IfThenElse(hn::Gt(value, splat(clamp_limit)), splat(clamp_limit), value);
}

// Zero and NaN stay as they are.
HWY_INLINE Vector signed_root(Vector value) {
  const Vector size = hn::Abs(value);
  const Vector root = hn::Sqrt(hn::Max(size, splat(root_floor)));
  return hn::IfThenElse(hn::Gt(size, splat(0)), hn::CopySign(root, value), value);
}

HWY_INLINE Vector activate(Activation activation, Vector value) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return hn::IfThenZeroElse(hn::Lt(value, splat(0)), value);
    case Activation::gelu:
      return hn::Mul(value, normal_share(value));
    case Activation::gelu_tanh:
      return times_sigmoid(value, gelu_argument(value));
    case Activation::silu:
      return times_sigmoid(value, value);
    case Activation::clamped_silu:
      return times_sigmoid(capped(value), hn::Mul(capped(value), splat(clamped_steepness)));
    case Activation::sigmoid:
      return times_sigmoid(splat(1), value);
    case Activation::root_sigmoid:
      return times_sigmoid(splat(1), signed_root(value));
  }
  return value;
}

// What an activated gate multiplies.
HWY_INLINE Vector gated_value(Activation activation, Vector value) {
  if (activation != Activation::clamped_silu) return value;
  return hn::Add(hn::CopySign(capped(hn::Abs(value)), value), splat(1));
}

// From the gradient of that to the value's.
HWY_INLINE Vector through_gated_value(Activation activation, Vector value, Vector gradient) {
  if (activation != Activation::clamped_silu) return gradient;
  return hn::IfThenZeroElse(hn::Gt(hn::Abs(value), splat(clamp_limit)), gradient);
}

struct ActivationSlope {
  Vector value;
  Vector slope;
};

// sigmoid(argument), and its derivative.
HWY_INLINE ActivationSlope sigmoid_slope(Vector argument) {
  const Vector small = fast_exp(hn::Neg(hn::Abs(argument)));
  const Vector upper = hn::Div(splat(1), hn::Add(splat(1), small));
  const Vector lower = hn::Mul(small, upper);
  return {hn::IfNegativeThenElse(argument, lower, upper), hn::Mul(lower, upper)};
}

// Of value * sigmoid(argument), where `growth` is the value times the argument's derivative.
HWY_INLINE ActivationSlope times_sigmoid_slope(Vector value, Vector argument, Vector growth) {
  const ActivationSlope sigmoid = sigmoid_slope(argument);
  return {hn::Mul(value, sigmoid.value), hn::MulAdd(sigmoid.slope, growth, sigmoid.value)};
}

HWY_INLINE ActivationSlope slope_of(Activation activation, Vector value) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu: {
      const Vector step = hn::IfThenElseZero(hn::Gt(value, splat(0)), splat(1));
      return {hn::Mul(value, step), step};
    }
    case Activation::gelu: {
      constexpr float peak = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
      const Vector share = normal_share(value);
      return {hn::Mul(value, share), hn::MulAdd(hn::Mul(value, splat(peak)), bell(value), share)};
    }
    case Activation::gelu_tanh: {
      const Vector derivative =
          hn::MulAdd(hn::Mul(value, value), splat(3 * gelu_cubic), splat(gelu_linear));
      return times_sigmoid_slope(value, gelu_argument(value), hn::Mul(value, derivative));
    }
    case Activation::silu:
      return times_sigmoid_slope(value, value, value);
    case Activation::clamped_silu: {
      const Vector argument = hn::Mul(capped(value), splat(clamped_steepness));
      const ActivationSlope free = times_sigmoid_slope(capped(value), argument, argument);
      return {free.value, hn::IfThenZeroElse(hn::Gt(value, splat(clamp_limit)), free.slope)};
    }
    case Activation::sigmoid:
      return sigmoid_slope(value);
    case Activation::root_sigmoid: {
      const Vector root = signed_root(value);
      const ActivationSlope outer = sigmoid_slope(root);
      const Vector slope = hn::Div(outer.slope, hn::Abs(hn::Add(root, root)));
      return {outer.value, hn::IfThenZeroElse(hn::Lt(hn::Abs(value), splat(root_floor)), slope)};
    }
  }
  return {value, splat(1)};
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
