// Multiply, and SoftCap with its gradient.
#include <algorithm>

#include "device/cpu/kernel_context.h"
#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

inline Row group_in(const GroupedRows& rows, int64_t row, int64_t group) {
  return {rows.tensor, rows.tensor.rows == 1 ? 0 : row,
          rows.groups == 1 ? 0 : group * rows.width()};
}

// One group of a factor, at the product's full width.
class FactorGroup {
 public:
  FactorGroup(const GroupedRows& factor, int64_t row, int64_t group, int64_t width)
      : row_(group_in(factor, row, group)), is_uniform_(factor.width() < width) {
    if (is_uniform_ && !factor.tensor.empty()) uniform_ = hn::GetLane(row_.get(0, 1));
  }

  HWY_INLINE Vector operator()(int64_t index, int64_t count) const {
    return is_uniform_ ? splat(uniform_) : row_.get(index, count);
  }

 private:
  Row row_;
  bool is_uniform_;
  float uniform_ = 1;
};

void multiply_group(const Multiply& kernel, int64_t row, int64_t group, int64_t width) {
  const FactorGroup left(kernel.left, row, group, width);
  const FactorGroup right(kernel.right, row, group, width);
  const Row output = group_in(kernel.output, row, group);
  const bool adds = kernel.accumulate || group >= kernel.output.groups;
  const auto put = [&](Vector product, int64_t index, int64_t count) HWY_ATTR {
    const Vector scaled = hn::Mul(product, splat(kernel.scale));
    output.set(adds ? hn::Add(output.get(index, count), scaled) : scaled, index, count);
  };
  const bool sums = kernel.output.width() < width;
  Vector sum = splat(0);
  for (int64_t index = 0; index < width; index += lanes) {
    const int64_t count = width - index;
    const Vector product = hn::Mul(left(index, count), right(index, count));
    if (sums) {
      sum = hn::Add(sum, hn::IfThenElseZero(first_lanes(count), product));
    } else {
      put(product, index, count);
    }
  }
  if (sums) put(hn::SumOfLanes(floats, sum), 0, 1);
}

void run_on_cpu(const Multiply& kernel, KernelContext& context) {
  const int64_t groups = std::max({kernel.left.groups, kernel.right.groups, kernel.output.groups});
  const int64_t width =
      std::max({kernel.left.width(), kernel.right.width(), kernel.output.width()});
  const Tensor products{.rows = kernel.output.tensor.rows, .columns = groups * width};
  context.for_each_row(products, [&](int64_t row) {
    for (int64_t group = 0; group < groups; ++group) {
      multiply_group(kernel, row, group, width);
    }
  });
}

void cap_piece(const SoftCap& kernel, int64_t row, Range columns) {
  float* values = kernel.values.row<float>(row);
  for (int64_t index = columns.begin; index < columns.end; index += lanes) {
    const int64_t left = columns.end - index;
    const Vector value = load(values + index, left);
    const Vector small = fast_exp(hn::Mul(hn::Abs(value), splat(-2 / kernel.cap)));
    const Vector size = hn::Div(hn::Sub(splat(1), small), hn::Add(splat(1), small));
    store(hn::CopySign(hn::Mul(size, splat(kernel.cap)), value), values + index, left);
  }
}

void run_on_cpu(const SoftCap& kernel, KernelContext& context) {
  context.for_each_piece(kernel.values,
                         [&](int64_t row, Range columns) { cap_piece(kernel, row, columns); });
}

void differentiate_cap(const SoftCapGradient& kernel, int64_t row) {
  const float* capped = kernel.forward.values.row<float>(row);
  const Row gradient(kernel.gradient, row);
  for (int64_t index = 0; index < kernel.gradient.columns; index += lanes) {
    const int64_t left = kernel.gradient.columns - index;
    const Vector share = hn::Mul(load(capped + index, left), splat(1 / kernel.forward.cap));
    const Vector slope = hn::NegMulAdd(share, share, splat(1));
    gradient.set(hn::Mul(gradient.get(index, left), slope), index, left);
  }
}

void run_on_cpu(const SoftCapGradient& kernel, KernelContext& context) {
  context.for_each_row(kernel.gradient, [&](int64_t row) { differentiate_cap(kernel, row); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
