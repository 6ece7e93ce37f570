// RopeAngles and Rotate, and the turn of one head, which Attention has as a step.
#if defined(SHARDLM_CPU_ROPE_ROPE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ROPE_ROPE_INL_H
#undef SHARDLM_CPU_ROPE_ROPE_INL_H
#else
#define SHARDLM_CPU_ROPE_ROPE_INL_H
#endif

#include <cmath>

#include "device/cpu/kernel_context.h"
#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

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

// A row of RopeAngles' output.
inline void fill_angles(const Tensor& frequencies, float scale, int64_t position, float* target) {
  const int64_t pairs = frequencies.columns;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float angle = static_cast<float>(position) * frequencies.row<float>(0)[pair];
    // In f64, so that hosts with unlike C libraries round to the same f32.
    target[pair] = static_cast<float>(scale * std::cos(double{angle}));
    target[pairs + pair] = static_cast<float>(scale * std::sin(double{angle}));
  }
}

inline void run_on_cpu(const RopeAngles& kernel, KernelContext& context) {
  const auto fill_row = [&](int64_t token) {
    fill_angles(kernel.frequencies, kernel.scale, kernel.positions.row<int32_t>(0)[token],
                kernel.output.row<float>(token));
  };
  context.for_each_row(kernel.output, fill_row, tokens_per_task);
}

template <class Narrow>
void rotate_token(const Rotate& kernel, int64_t token) {
  for (int64_t first = 0; first < kernel.heads.columns; first += kernel.head_dim) {
    rotate(kernel.rotation.row<float>(token), kernel.rotation.columns / 2, kernel.reverse ? -1 : 1,
           kernel.heads.row<Narrow>(token) + first);
  }
}

inline void run_on_cpu(const Rotate& kernel, KernelContext& context) {
  const auto task = kernel.heads.dtype == DType::f32 ? rotate_token<float> : rotate_token<Bf16>;
  context.for_each_row(kernel.heads, [&](int64_t token) { task(kernel, token); });
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
