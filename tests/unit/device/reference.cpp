#include "unit/device/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

namespace shardlm::test {
namespace {

void normalize_row(const double* input, int64_t width, const NormValues& norm, Estimate* output) {
  const auto count = static_cast<double>(width);
  double mean = 0;
  double mean_magnitude = 0;
  if (norm.kind == NormKind::layer) {
    for (int64_t index = 0; index < width; ++index) {
      mean += input[index] / count;
      mean_magnitude += std::abs(input[index]) / count;
    }
  }
  double variance = 0;
  for (int64_t index = 0; index < width; ++index) {
    variance += (input[index] - mean) * (input[index] - mean) / count;
  }
  for (int64_t index = 0; index < width; ++index) {
    const double factor = norm.weight[0][index] / std::sqrt(variance + norm.epsilon);
    const double magnitude = (std::abs(input[index]) + mean_magnitude) * std::abs(factor);
    output[index] = {(input[index] - mean) * factor, f32_error * magnitude};
    if (norm.bias.rows > 0) output[index] = plus(output[index], norm.bias[0][index]);
  }
}

// Adds a share of each value's size to its error.
Estimates widened(Estimates estimates, double share) {
  for (Estimate& estimate : estimates.cells) {
    estimate.error += share * (std::abs(estimate.value) + estimate.error);
  }
  return estimates;
}

// Covers the roundings to 8 bits of all that the estimates cover, as InputRounding::plain_groups.
Estimates in_plain_groups(Estimates input, WeightFormat format) {
  const int64_t length = traits_of(format).padding_columns == block_columns ? block_columns : 32;
  for (auto rest = std::span(input.cells); !rest.empty(); rest = rest.subspan(length)) {
    double step = 0;
    double step_error = 0;
    for (const auto [value, error] : rest.first(length)) {
      step = std::max(step, std::abs(value) / 127);
      step_error = std::max(step_error, error / 127);
    }
    for (auto& [value, error] : rest.first(length)) {
      const double level = value / step;
      const double doubt =
          ((error + (std::abs(level) * step_error)) / step) + (127 * f32_error / 10);
      const double low = std::round(level - doubt);
      const double high = std::round(level + doubt);
      value = (low + high) / 2 * step;
      error = ((high - low) / 2 * step) + (std::abs(level) * step_error);
    }
  }
  return input;
}

Estimate dot(const Estimate* input, const double* weights, int64_t width) {
  double value = 0;
  double error = 0;
  for (int64_t index = 0; index < width; ++index) {
    value += input[index].value * weights[index];
    error += input[index].error * std::abs(weights[index]);
  }
  return {value, error};
}

Estimates linear(const LinearProblem& problem, const Values& weights, const Estimates& normal) {
  // No activation is steeper than this.
  constexpr double steepest = 1.13;
  const LinearShape& shape = problem.shape;
  const Estimates input = widened(normal, f32_error);
  const auto affine = [&](int64_t token, int64_t row) {
    const Estimate sum = dot(input[token], weights[row], weights.columns);
    return shape.bias ? plus(sum, problem.bias[0][row]) : sum;
  };
  Estimates output(shape.tokens, shape.matrix.outputs);
  for (int64_t token = 0; token < output.rows; ++token) {
    for (int64_t column = 0; column < output.columns; ++column) {
      const Estimate sum = affine(token, column);
      Estimate result{activate(shape.activation, sum.value), steepest * sum.error};
      if (shape.matrix.gated) {
        const Estimate other = affine(token, output.columns + column);
        result = product(result, {gated_value(shape.activation, other.value), other.error});
      }
      if (shape.accumulate) result = plus(result, problem.previous[token][column]);
      output[token][column] = result;
    }
  }
  return rounded_to(shape.output_dtype, output);
}

// One head of every position, normalized and rotated.
Estimates prepared_head(const AttentionShape& shape, const Values& qkv, const Values& rotation,
                        int64_t first_column, const NormValues& norm) {
  Estimates head =
      normalized(qkv.slice_columns({first_column, first_column + shape.head_dim}), norm);
  for (int64_t row = 0; row < head.rows; ++row) {
    for (int64_t pair = 0; pair < shape.pairs; ++pair) {
      const double cosine = rotation[row][pair];
      const double sine = rotation[row][shape.pairs + pair];
      const Estimate x = head[row][pair];
      const Estimate y = head[row][shape.pairs + pair];
      // Two products and a sum lose far less than a long sum does.
      const double lost = (std::abs(x.value) + std::abs(y.value)) * f32_error / 10;
      const double error =
          lost + (std::max(x.error, y.error) * (std::abs(cosine) + std::abs(sine)));
      head[row][pair] = {(x.value * cosine) - (y.value * sine), error};
      head[row][shape.pairs + pair] = {(y.value * cosine) + (x.value * sine), error};
    }
  }
  return head;
}

Estimate score(const Estimate* query, const Estimate* key, int64_t width, double scale) {
  double value = 0;
  double error = 0;
  for (int64_t index = 0; index < width; ++index) {
    const Estimate term = product(query[index], key[index]);
    value += term.value;
    error += term.error;
  }
  return {value * scale, error * scale};
}

// If score j is off by d[j], the output o moves by sum(p[j] * expm1(d[j]) * (v[j] - o)) over
// sum(p[j] * exp(d[j])). Rounding a probability is one more such error.
void attend(const AttentionShape& shape, const Estimate* query, const Estimates& keys,
            const Values& values, const std::vector<int64_t>& seen, double sink, Estimate* output) {
  const double rounding = f32_error + (shape.dtype == DType::bf16 ? bf16_error : 0);
  const double scale = shape.scale();
  std::vector<Estimate> scores;
  double largest = sink;
  for (const int64_t position : seen) {
    scores.push_back(score(query, keys[position], shape.head_dim, scale));
    largest = std::max(largest, scores.back().value);
  }
  double total = std::exp(sink - largest);
  double least_total = total / (1 + rounding);
  double total_doubt = total * rounding;
  for (size_t key = 0; key < seen.size(); ++key) {
    const auto [value, error] = scores[key];
    const double weight = std::exp(value - largest);
    const double excess = std::expm1(error + rounding);
    total += weight;
    least_total += weight / (1 + excess);
    total_doubt += weight * excess;
    const double* row = values[seen[key]];
    for (int64_t index = 0; index < shape.head_dim; ++index) {
      output[index].value += weight * row[index];
      output[index].error += weight * excess * std::abs(row[index]);
    }
  }
  for (int64_t index = 0; index < shape.head_dim; ++index) {
    const double mean = output[index].value / total;
    output[index] = {mean, (output[index].error + (total_doubt * std::abs(mean))) / least_total};
  }
}

Estimates attention(const AttentionProblem& problem, const Sequence& sequence) {
  const AttentionShape& shape = problem.shape;
  const Range wanted = sequence.positions;
  const Values wanted_qkv = sequence.qkv.slice_rows(wanted);
  const Values wanted_rotation = sequence.rotation.slice_rows(wanted);
  const double query_error = f32_error + (shape.dtype == DType::bf16 ? bf16_error : 0);

  Estimates output(wanted.size(), shape.query_heads * shape.head_dim);
  Estimates keys;
  Values values;
  for (int64_t head = 0; head < shape.query_heads; ++head) {
    const int64_t kv_head = shape.kv_head_of(head);
    if (head == 0 || kv_head != shape.kv_head_of(head - 1)) {
      keys = rounded_to(shape.dtype, prepared_head(shape, sequence.qkv, sequence.rotation,
                                                   shape.key_column(kv_head), problem.key_norm));
      const Range columns{shape.value_column(kv_head), shape.value_column(kv_head + 1)};
      values = rounded(sequence.qkv.slice_columns(columns), shape.dtype);
    }
    const int64_t column = head * shape.head_dim;
    const double sink =
        problem.sinks.rows > 0 ? problem.sinks[0][head] : -std::numeric_limits<double>::infinity();
    const Estimates queries = widened(
        prepared_head(shape, wanted_qkv, wanted_rotation, column, problem.query_norm), query_error);
    for (int64_t row = 0; row < output.rows; ++row) {
      const int64_t end = wanted.begin + row + 1;
      const int64_t begin = shape.window == 0 ? 0 : std::max<int64_t>(0, end - shape.window);
      std::vector<int64_t> seen;
      for (int64_t position = begin; position < end; ++position) {
        if (is_chosen(sequence.groups, end - 1, problem.group_tokens, end - 1, position)) {
          seen.push_back(position);
        }
      }
      attend(shape, queries[row], keys, values, seen, sink, output[row] + column);
    }
  }
  return rounded_to(shape.output_dtype, output);
}

}  // namespace

Estimates rounded_to(DType dtype, Estimates estimates) {
  if (dtype != DType::bf16) return estimates;
  for (Estimate& estimate : estimates.cells) {
    estimate = rounded_to_bf16(estimate);
  }
  return estimates;
}

Estimate product(Estimate left, Estimate right) {
  return {left.value * right.value, (std::abs(left.value) * right.error) +
                                        (left.error * (std::abs(right.value) + right.error))};
}

Estimate plus(Estimate sum, double term) {
  return {sum.value + term, sum.error + (f32_error * std::abs(term))};
}

Estimates normalized(const Values& input, const NormValues& norm) {
  Estimates output(input.rows, input.columns);
  if (norm.kind == NormKind::none) {
    std::ranges::transform(input.cells, output.cells.begin(),
                           [](double value) { return Estimate{value, 0}; });
    return output;
  }
  for (int64_t row = 0; row < input.rows; ++row) {
    normalize_row(input[row], input.columns, norm, output[row]);
  }
  return output;
}

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return std::max(x, 0.0);
    case Activation::gelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::clamped_silu:
      return std::min(x, 7.0) / (1 + std::exp(-1.702 * std::min(x, 7.0)));
    case Activation::root_sigmoid:
      return x == 0 ? 0.5
                    : activate(Activation::sigmoid,
                               std::copysign(std::sqrt(std::max(std::abs(x), 1e-6)), x));
  }
  return x;
}

double gated_value(Activation activation, double x) {
  return activation == Activation::clamped_silu ? std::clamp(x, -7.0, 7.0) + 1 : x;
}

std::vector<Estimates> reference(const LinearProblem& problem) {
  const DType dtype = activation_dtype(problem.shape.matrix.format);
  const Values weights = rounded(problem.weights, dtype);
  const Estimates input = normalized(problem.input, problem.norm);
  std::vector<Estimates> answers{linear(problem, weights, input)};
  if (dtype == DType::bf16 && problem.shape.input_dtype == DType::f32) {
    answers.push_back(linear(problem, weights, rounded_to(dtype, input)));
  }
  if (is_coded(problem.shape.matrix.format)) {
    answers.push_back(
        linear(problem, problem.weights, in_plain_groups(input, problem.shape.matrix.format)));
  }
  return answers;
}

Estimates reference(const AttentionProblem& problem) {
  Estimates output;
  for (const Sequence& sequence : problem.sequences) {
    output.append_rows(attention(problem, sequence));
  }
  return output;
}

}  // namespace shardlm::test
