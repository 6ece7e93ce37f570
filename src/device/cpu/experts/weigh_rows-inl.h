// WeighRows and its gradient.
#include "device/cpu/kernel_context.h"
#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

void run_on_cpu(const WeighRows& kernel, KernelContext& context) {
  context.for_each_row(kernel.output, [&](int64_t row) {
    Row(kernel.output, row)
        .take(Row(kernel.input, row), kernel.output.columns, false,
              kernel.weights.row<float>(0)[row]);
  });
}

void differentiate_weighed_row(const WeighRowsGradient& kernel, int64_t row) {
  const Row input(kernel.input, row);
  const Row gradient(kernel.gradient, row);
  const Vector weight = splat(kernel.weights.row<float>(0)[row]);
  Vector sum = splat(0);
  for (int64_t index = 0; index < kernel.input.columns; index += lanes) {
    const int64_t left = kernel.input.columns - index;
    const Vector value = gradient.get(index, left);
    sum = hn::MulAdd(value, input.get(index, left), sum);
    gradient.set(hn::Mul(value, weight), index, left);
  }
  kernel.weight_gradient.row<float>(0)[row] = hn::ReduceSum(floats, sum);
}

void run_on_cpu(const WeighRowsGradient& kernel, KernelContext& context) {
  context.for_each_row(kernel.gradient,
                       [&](int64_t row) { differentiate_weighed_row(kernel, row); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
