#include "model/tape/products.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace shardlm {
namespace {

// A quantized matrix is transposed so many rows at a time.
constexpr int64_t transposed_rows = 2048;

}  // namespace

Tensor Gradients::of(const Tensor& parameter) const {
  const std::less<const std::byte*> is_before;
  if (parameter.empty() || weights.empty() || is_before(parameter.data, weights.data) ||
      !is_before(parameter.data, weights.data + weights.row_bytes())) {
    return {};
  }
  const int64_t offset = (parameter.data - weights.data) / size_of(weights.dtype);
  return Tensor::dense(values.data + (offset * size_of(values.dtype)), values.dtype, parameter.rows,
                       parameter.columns);
}

std::vector<Tensor> Gradients::of(const Projection& projection) const {
  std::vector<Tensor> found{of(projection.training.a)};
  for (size_t index = 0; index < projection.matrices.size(); ++index) {
    found.push_back(of(plain_rows_of(projection.matrices[index])));
    found.push_back(of(projection.training.biases[index]));
  }
  for (const Adapter& adapter : projection.training.adapters) {
    found.push_back(of(adapter.b));
  }
  std::erase_if(found, std::mem_fn(&Tensor::empty));
  return found;
}

std::vector<int32_t> cut_into_segments(std::span<const int32_t> sequence_bounds, int64_t longest) {
  std::vector<int32_t> bounds{sequence_bounds.front()};
  for (const int32_t end : sequence_bounds) {
    for (int64_t parts = divide_up(end - bounds.back(), longest); parts > 0; --parts) {
      bounds.push_back(bounds.back() + static_cast<int32_t>(divide_up(end - bounds.back(), parts)));
    }
  }
  return bounds;
}

Tensor plain_rows_of(const Matrix& matrix) {
  const MatrixShape& shape = matrix.shape;
  const std::optional<DType> element = traits_of(shape.format).element;
  return element ? Tensor::dense(matrix.data, *element, shape.outputs, shape.columns) : Tensor{};
}

int64_t Products::rank_of(const Projection& projection) {
  const std::vector<Adapter>& adapters = projection.training.adapters;
  return adapters.empty() ? 0 : adapters.back().inputs.end;
}

void Products::multiply(const Projection& projection, const ProductInput& input,
                        const Tensor& addend, const Tensor& output) {
  const int64_t start = memory_.used_bytes();
  const TrainingParts& parts = projection.training;
  Tensor ordered = input.rows;
  if (!projection.column_order.keeps_order()) {
    ordered = memory_.take(narrow_, ordered.rows, ordered.columns);
    interleave(projection.column_order, input.rows, ordered, /*goes_back=*/false);
  }
  Range rows;
  for (size_t index = 0; index < projection.matrices.size(); ++index) {
    const Matrix& matrix = projection.matrices[index];
    rows = {rows.end, rows.end + matrix.shape.outputs};
    const Tensor own_addend = addend.columns == 0 ? addend : addend.slice_columns(rows);
    const Tensor own = output.slice_columns(rows);
    if (is_quantized(matrix.shape.format)) {
      multiply_quantized(ordered, matrix, parts.biases[index], own_addend, own);
    } else {
      queue_.run(
          Matmul{{ordered}, {plain_rows_of(matrix)}, 1, parts.biases[index], own_addend, own});
    }
  }
  memory_.rewind(start);

  if (parts.adapters.empty()) return;
  queue_.run(Matmul{.left = {input.rows}, .right = {parts.a}, .output = input.reduced});
  for (const auto& [b, scale, inputs, outputs] : parts.adapters) {
    const Tensor part = output.slice_columns(outputs);
    queue_.run(Matmul{{input.reduced.slice_columns(inputs)}, {b}, scale, {}, part, part});
  }
}

void Products::differentiate(const Projection& projection, const ProductInput& input,
                             const Tensor& output_gradient, const Tensor& input_gradient,
                             const GradientTarget& target) {
  const int64_t start = memory_.used_bytes();
  const TrainingParts& parts = projection.training;
  pass_back(projection, output_gradient, input_gradient);
  Range rows;
  for (size_t index = 0; index < projection.matrices.size(); ++index) {
    const Matrix& matrix = projection.matrices[index];
    rows = {rows.end, rows.end + matrix.shape.outputs};
    const Tensor own = output_gradient.slice_columns(rows);
    differentiate_weights(plain_rows_of(matrix), input.rows, own, 1, target);
    queue_.run(
        ColumnSums{own, target.gradients.accumulate, target.gradients.of(parts.biases[index])});
  }

  if (!parts.adapters.empty()) {
    const Tensor reduced_gradient = memory_.take(narrow_, input.rows.rows, parts.a.rows);
    for (const auto& [b, scale, inputs, outputs] : parts.adapters) {
      const Tensor part = output_gradient.slice_columns(outputs);
      queue_.run(Matmul{{part}, {b, true}, scale, {}, {}, reduced_gradient.slice_columns(inputs)});
      differentiate_weights(b, input.reduced.slice_columns(inputs), part, scale, target);
    }
    queue_.run(Matmul{{reduced_gradient}, {parts.a, true}, 1, {}, input_gradient, input_gradient});
    differentiate_weights(parts.a, input.rows, reduced_gradient, 1, target);
  }
  memory_.rewind(start);
}

void Products::differentiate_weights(const Tensor& weights, const Tensor& input,
                                     const Tensor& output_gradient, float scale,
                                     const GradientTarget& target) {
  const Tensor gradient = target.gradients.of(weights);
  const bool accumulate = target.gradients.accumulate;
  if (gradient.empty()) return;
  if (target.gradients.is_on_grid()) {
    queue_.run(GridMatmul{output_gradient, input, target.segments, scale, accumulate, gradient});
    return;
  }
  queue_.run(Matmul{.left = {output_gradient, true},
                    .right = {input, true},
                    .scale = scale,
                    .addend = accumulate ? gradient : Tensor{},
                    .output = gradient});
}

// The input is rounded as in inference, and the gradient passes that rounding unchanged.
void Products::multiply_quantized(const Tensor& input, const Matrix& matrix, const Tensor& bias,
                                  const Tensor& addend, const Tensor& output) {
  const Tensor wide_bias = memory_.take(DType::f32, bias.rows, bias.columns);
  queue_.run(Convert{.input = bias, .output = wide_bias});
  if (!addend.empty()) queue_.run(Convert{.input = addend, .output = output});
  queue_.run(Linear{.input = input,
                    .weights = matrix,
                    .bias = wide_bias,
                    .accumulate = !addend.empty(),
                    .output = output});
}

void Products::pass_back(const Projection& projection, const Tensor& output_gradient,
                         const Tensor& input_gradient) {
  const Tensor only = plain_rows_of(projection.matrices.front());
  if (only.rows == output_gradient.columns) {
    queue_.run(Matmul{.left = {output_gradient}, .right = {only, true}, .output = input_gradient});
    return;
  }
  const int64_t columns = input_gradient.columns;
  const Tensor sum = memory_.take(DType::f32, input_gradient.rows, columns);
  const int64_t start = memory_.used_bytes();
  Range rows;
  for (const Matrix& matrix : projection.matrices) {
    const int64_t outputs = matrix.shape.outputs;
    if (!is_quantized(matrix.shape.format)) {
      rows = {rows.end, rows.end + outputs};
      queue_.run(Matmul{.left = {output_gradient.slice_columns(rows)},
                        .right = {plain_rows_of(matrix), true},
                        .addend = rows.begin == 0 ? Tensor{} : sum,
                        .output = sum});
      continue;
    }
    // In 8 bits like the way there, whose products are twice as fast as bf16's.
    for (int64_t first = 0; first < outputs; first += transposed_rows) {
      rows = {rows.end, rows.end + std::min(transposed_rows, outputs - first)};
      const MatrixShape shape{columns, rows.size(), WeightFormat::q8};
      const Matrix transposed{shape, memory_.take(shape.bytes())};
      queue_.run(TransposeWeights{matrix, first, transposed});
      queue_.run(Linear{.input = output_gradient.slice_columns(rows),
                        .weights = transposed,
                        .accumulate = rows.begin > 0,
                        .output = sum});
      memory_.rewind(start);
    }
  }
  interleave(projection.column_order, input_gradient, sum, /*goes_back=*/true);
}

void Products::interleave(Interleaving order, const Tensor& natural, const Tensor& ordered,
                          bool goes_back) {
  const int64_t width = order.keeps_order() ? natural.columns : order.width;
  for (int64_t first = 0; first < natural.columns; first += width) {
    Convert copy{.input = natural.slice_columns({first, first + width}),
                 .output = ordered.slice_columns({order(first), order(first) + width})};
    if (goes_back) std::swap(copy.input, copy.output);
    queue_.run(copy);
  }
}

}  // namespace shardlm
