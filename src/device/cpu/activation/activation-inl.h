// Activate and the gate of gated attention, with their gradients.
#include "device/cpu/activation/functions-inl.h"
#include "device/cpu/kernel_context.h"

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
    if (is_gated) {
      value = hn::Mul(value, gated_value(activation, load(input + width + index, left)));
    }
    store(value, output + index, left);
  }
}

void run_on_cpu(const Activate& kernel, KernelContext& context) {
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
    const ActivationSlope local = slope_of(activation, load(input + index, left));
    Vector gradient = load(output_gradient + index, left);
    if (is_gated) {
      const Vector other = load(input + width + index, left);
      const Vector passed = hn::Mul(gradient, local.value);
      store(through_gated_value(activation, other, passed), target + width + index, left);
      gradient = hn::Mul(gradient, gated_value(activation, other));
    }
    store(hn::Mul(gradient, local.slope), target + index, left);
  }
}

void run_on_cpu(const ActivateGradient& kernel, KernelContext& context) {
  const auto task =
      kernel.input.dtype == DType::f32 ? differentiate_row<float> : differentiate_row<Bf16>;
  context.for_each_row(kernel.input_gradient, [&](int64_t row) { task(kernel, row); });
}

void gate_row(const SigmoidGate& kernel, int64_t row) {
  const Row values(kernel.values, row);
  const Row gate(kernel.gate, row);
  const Row output(kernel.output, row);
  for (int64_t index = 0; index < kernel.values.columns; index += lanes) {
    const int64_t left = kernel.values.columns - index;
    output.set(times_sigmoid(values.get(index, left), gate.get(index, left)), index, left);
  }
}

void run_on_cpu(const SigmoidGate& kernel, KernelContext& context) {
  context.for_each_row(kernel.values, [&](int64_t row) { gate_row(kernel, row); });
}

void differentiate_gate_row(const SigmoidGateGradient& kernel, int64_t row) {
  for (int64_t index = 0; index < kernel.values.columns; index += lanes) {
    const int64_t left = kernel.values.columns - index;
    const Vector gate = Row(kernel.gate, row).get(index, left);
    const Vector passed = times_sigmoid(Row(kernel.output_gradient, row).get(index, left), gate);
    Row(kernel.value_gradient, row).set(passed, index, left);
    const Vector product = hn::Mul(passed, Row(kernel.values, row).get(index, left));
    Row(kernel.gate_gradient, row).set(times_sigmoid(product, hn::Neg(gate)), index, left);
  }
}

void run_on_cpu(const SigmoidGateGradient& kernel, KernelContext& context) {
  context.for_each_row(kernel.values, [&](int64_t row) { differentiate_gate_row(kernel, row); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
