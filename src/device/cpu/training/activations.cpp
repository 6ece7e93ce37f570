// Activate, its gradient, and Rotate.
#include <cstdint>

#include "device/cpu/training/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/training/activations.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

template <class Narrow>
void activate_row(const Activate& kernel, int64_t row) {
  const Activation activation = kernel.activation;
  const int64_t width = kernel.output.columns;
  const bool is_gated = kernel.input.columns > width;
  const Narrow* input = kernel.input.row<Narrow>(row);
  auto* output = kernel.output.row<Narrow>(row);
  for (int64_t index = 0; index < width; index += lanes) {
    const int64_t left = width - index;
    Vector value = activate(activation, load(input + index, left));
    if (is_gated) value = hn::Mul(value, load(input + width + index, left));
    store(value, output + index, left);
  }
}

void activate_rows(const Activate& kernel, KernelContext& context) {
  const auto task = kernel.output.dtype == DType::f32 ? activate_row<float> : activate_row<Bf16>;
  context.for_each_row(kernel.output, [&](int64_t row) { task(kernel, row); });
}

template <class Narrow>
void differentiate_row(const ActivateGradient& kernel, int64_t row) {
  const Activation activation = kernel.activation;
  const int64_t width = kernel.output_gradient.columns;
  const bool is_gated = kernel.input.columns > width;
  const Narrow* input = kernel.input.row<Narrow>(row);
  const Narrow* output_gradient = kernel.output_gradient.row<Narrow>(row);
  auto* target = kernel.input_gradient.row<Narrow>(row);
  for (int64_t index = 0; index < width; index += lanes) {
    const int64_t left = width - index;
    const Vector value = load(input + index, left);
    const ActivationSlope local = slope_of(activation, value);
    Vector gradient = load(output_gradient + index, left);
    if (is_gated) {
      store(hn::Mul(gradient, hn::Mul(value, local.factor)), target + width + index, left);
      gradient = hn::Mul(gradient, load(input + width + index, left));
    }
    store(hn::Mul(gradient, local.slope), target + index, left);
  }
}

void activate_gradient(const ActivateGradient& kernel, KernelContext& context) {
  const auto task =
      kernel.input.dtype == DType::f32 ? differentiate_row<float> : differentiate_row<Bf16>;
  context.for_each_row(kernel.input_gradient, [&](int64_t row) { task(kernel, row); });
}

template <class Narrow>
void rotate_token(const Rotate& kernel, int64_t token) {
  for (int64_t first = 0; first < kernel.heads.columns; first += kernel.head_dim) {
    rotate(kernel.rotation.row<float>(token), kernel.rotation.columns / 2, kernel.reverse ? -1 : 1,
           kernel.heads.row<Narrow>(token) + first);
  }
}

void rotate_heads(const Rotate& kernel, KernelContext& context) {
  const auto task = kernel.heads.dtype == DType::f32 ? rotate_token<float> : rotate_token<Bf16>;
  context.for_each_row(kernel.heads, [&](int64_t token) { task(kernel, token); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void run_on_cpu(const Activate& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), activate_rows)(kernel, context);
}

void run_on_cpu(const ActivateGradient& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), activate_gradient)(kernel, context);
}

void run_on_cpu(const Rotate& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), rotate_heads)(kernel, context);
}

}  // namespace shardlm
#endif
