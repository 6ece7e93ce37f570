// Normalize and its gradient.
#include <algorithm>

#include "device/cpu/grid-inl.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/norm/standardize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// The weights' gradients are summed over blocks of this many rows, and then over the blocks.
constexpr int64_t norm_block_rows = 32;

// The norm's weight with its offset. As with load, `count` is how many are left from `index` on.
template <class Narrow>
struct Gain {
  const Narrow* weight;
  float offset;

  explicit Gain(const Norm& norm)
      : weight(norm.weight.row<Narrow>(0)), offset(norm.weight_offset) {}

  HWY_INLINE Vector operator()(int64_t index, int64_t count) const {
    return weight == nullptr ? splat(1) : hn::Add(load(weight + index, count), splat(offset));
  }
};

template <class Input, class Narrow>
void normalize_group(const Norm& norm, const Input* input, Narrow* output) {
  const int64_t width = norm.width();
  const Standardizer standardize = standardizer_of(norm, input, width);
  const Gain<Narrow> gain(norm);
  const Narrow* bias = norm.bias.empty() ? nullptr : norm.bias.row<Narrow>(0);
  for (int64_t index = 0; index < width; index += lanes) {
    const int64_t left = width - index;
    const Vector value = hn::Mul(standardize(load(input + index, left)), gain(index, left));
    store(bias == nullptr ? value : hn::Add(value, load(bias + index, left)), output + index, left);
  }
}

template <class Input, class Narrow>
void normalize_as(const Normalize& kernel, KernelContext& context) {
  const int64_t width = kernel.norm.width();
  invariant(width > 0 || kernel.output.empty(), "a norm has a width");
  context.for_each_row(kernel.output, [&](int64_t row) {
    for (int64_t first = 0; first < kernel.output.columns; first += width) {
      normalize_group(kernel.norm, kernel.input.row<Input>(row) + first,
                      kernel.output.row<Narrow>(row) + first);
    }
  });
}

void run_on_cpu(const Normalize& kernel, KernelContext& context) {
  if (kernel.output.dtype == DType::f32) {
    normalize_as<float, float>(kernel, context);
  } else if (kernel.input.dtype == DType::f32) {
    normalize_as<float, Bf16>(kernel, context);
  } else {
    normalize_as<Bf16, Bf16>(kernel, context);
  }
}

HWY_INLINE void add_product(Vector left, Vector right, float* sums) {
  store(hn::MulAdd(left, right, load(sums)), sums);
}

HWY_INLINE void add_product(Vector left, Vector right, double* sums) {
  put_term</*Adds=*/true>(hn::Mul(left, right), sums);
}

// The two sums are padded to whole vectors.
template <class Input, class Narrow, class Sum>
void differentiate_group(const NormalizeGradient& kernel, int64_t row, int64_t first,
                         Sum* weight_sums, Sum* bias_sums) {
  const int64_t width = kernel.norm.width();
  const Input* input = kernel.input.row<Input>(row) + first;
  const Gain<Narrow> gain(kernel.norm);
  const Narrow* output_gradient = kernel.output_gradient.row<Narrow>(row) + first;
  const Standardizer standardize = standardizer_of(kernel.norm, input, width);
  const bool wants_weight = !kernel.weight_gradient.empty();
  const bool wants_bias = !kernel.bias_gradient.empty();

  Vector sum = splat(0);
  Vector alignment = splat(0);
  for (int64_t index = 0; index < width; index += lanes) {
    const int64_t left = width - index;
    const Vector standard = standardize(load(input + index, left));
    const Vector gradient = load(output_gradient + index, left);
    const Vector weighted = hn::Mul(gradient, gain(index, left));
    sum = hn::Add(sum, weighted);
    alignment = hn::MulAdd(weighted, standard, alignment);
    if (wants_weight) add_product(gradient, standard, weight_sums + index);
    if (wants_bias) add_product(gradient, splat(1), bias_sums + index);
  }

  const auto count = static_cast<float>(width);
  const Vector mean =
      splat(kernel.norm.kind == NormKind::layer ? hn::ReduceSum(floats, sum) / count : 0);
  const Vector mean_alignment = splat(hn::ReduceSum(floats, alignment) / count);
  const bool accumulate = kernel.accumulate_input;
  Input* target = kernel.input_gradient.row<Input>(row) + first;
  for (int64_t index = 0; index < width; index += lanes) {
    const int64_t left = width - index;
    const Vector centered =
        hn::MulSub(load(output_gradient + index, left), gain(index, left), mean);
    Vector value =
        hn::Mul(hn::NegMulAdd(standardize(load(input + index, left)), mean_alignment, centered),
                splat(standardize.scale));
    if (accumulate) value = hn::Add(load(target + index, left), value);
    store(value, target + index, left);
  }
}

template <class Sum>
void differentiate_norm(const NormalizeGradient& kernel, DType sum_dtype, KernelContext& context) {
  auto* differentiate = differentiate_group<float, float, Sum>;
  if (kernel.output_gradient.dtype == DType::bf16) {
    differentiate = kernel.input.dtype == DType::f32 ? differentiate_group<float, Bf16, Sum>
                                                     : differentiate_group<Bf16, Bf16, Sum>;
  }
  const int64_t width = kernel.norm.width();
  const int64_t padded = round_up(width, strip_rows);
  const int64_t blocks = divide_up(kernel.input.rows, norm_block_rows);
  const Tensor sums = Tensor::dense(context.shared_scratch(blocks * 2 * padded * sizeof(Sum)),
                                    sum_dtype, blocks, 2 * padded);
  context.team().for_ranges(kernel.input.rows, norm_block_rows, [&](Range rows) {
    auto* block_sums = sums.row<Sum>(rows.begin / norm_block_rows);
    std::fill_n(block_sums, sums.columns, Sum{});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t first = 0; first < kernel.input.columns; first += width) {
        differentiate(kernel, row, first, block_sums, block_sums + padded);
      }
    }
  });
  const bool accumulate = kernel.accumulate_weights;
  context.run(ColumnSums{sums.slice_columns({0, width}), accumulate, kernel.weight_gradient});
  context.run(
      ColumnSums{sums.slice_columns({padded, padded + width}), accumulate, kernel.bias_gradient});
}

void run_on_cpu(const NormalizeGradient& kernel, KernelContext& context) {
  if (kernel.input.empty()) return;
  if (kernel.weight_gradient.dtype == DType::f64 || kernel.bias_gradient.dtype == DType::f64) {
    differentiate_norm<double>(kernel, DType::f64, context);
  } else {
    differentiate_norm<float>(kernel, DType::f32, context);
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
