#include "unit/device/training_reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace shardlm::test {

namespace {

// A device may take smaller probabilities for zero.
constexpr double negligible = 1e-25;

void add(Estimate& sum, Estimate term) {
  sum.value += term.value;
  sum.error += term.error + (f32_error * std::abs(term.value));
}

// sums += factor * row
void add_multiple(Estimate* sums, Estimate factor, const double* row, int64_t width) {
  const double error = factor.error + (f32_error * std::abs(factor.value));
  for (int64_t index = 0; index < width; ++index) {
    sums[index].value += factor.value * row[index];
    sums[index].error += error * std::abs(row[index]);
  }
}

// For sums no longer than a head, which lose less than long ones.
Estimate short_dot(const double* left, const double* right, int64_t width) {
  double value = 0;
  double magnitude = 0;
  for (int64_t index = 0; index < width; ++index) {
    value += left[index] * right[index];
    magnitude += std::abs(left[index] * right[index]);
  }
  return {value, magnitude * f32_error / 5};
}

Estimate minus(Estimate left, Estimate right) {
  return {left.value - right.value, left.error + right.error};
}

// The same cells in rows of another length.
template <class Cell>
Table<Cell> reshaped(Table<Cell> table, int64_t columns) {
  table.rows = std::ssize(table.cells) / columns;
  table.columns = columns;
  return table;
}

double spread_of(const double* input, int64_t width, const NormValues& norm) {
  const auto count = static_cast<double>(width);
  const double mean =
      norm.kind == NormKind::layer ? std::accumulate(input, input + width, 0.0) / count : 0;
  double variance = 0;
  for (int64_t index = 0; index < width; ++index) {
    variance += (input[index] - mean) * (input[index] - mean) / count;
  }
  return std::sqrt(variance + norm.epsilon);
}

double slope_of(Activation activation, double x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return x > 0 ? 1 : 0;
    case Activation::gelu:
      return (std::erfc(-x / std::numbers::sqrt2) / 2) +
             (x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi));
    case Activation::gelu_tanh: {
      const double root = std::sqrt(2 / std::numbers::pi);
      const double tanh = std::tanh(root * (x + (0.044715 * x * x * x)));
      return (1 + tanh + (x * (1 - (tanh * tanh)) * root * (1 + (3 * 0.044715 * x * x)))) / 2;
    }
    case Activation::silu: {
      const double sigmoid = 1 / (1 + std::exp(-x));
      return sigmoid * (1 + (x * (1 - sigmoid)));
    }
    case Activation::sigmoid:
      return activate(activation, x) * activate(activation, -x);
    case Activation::clamped_silu:
      return x > 7 ? 0 : slope_of(Activation::silu, 1.702 * x);
    case Activation::root_sigmoid: {
      const double root = std::sqrt(std::abs(x));
      return std::abs(x) < 1e-6 ? 0 : slope_of(Activation::sigmoid, root) / (2 * root);
    }
  }
  return 1;
}

Estimate activated(Activation activation, double x) {
  return {activate(activation, x), f32_error * std::abs(x)};
}

struct Softmax {
  std::vector<Estimate> probabilities;
  Estimate log_sum;
};

Softmax softmax(const std::vector<Estimate>& scores) {
  const double largest = std::ranges::max(scores, {}, &Estimate::value).value;
  double total = 0;
  double greatest_total = 0;
  for (const auto [value, error] : scores) {
    total += std::exp(value - largest);
    greatest_total += std::exp(value + error - largest);
  }
  Softmax result;
  result.log_sum = {largest + std::log(total), std::log(greatest_total / total) +
                                                   (f32_error * (1 + (std::abs(largest) / 10)))};
  for (const Estimate score : scores) {
    const auto [exponent, error] = minus(score, result.log_sum);
    const double probability = std::exp(exponent);
    const double share = std::expm1(error + (f32_error * std::abs(exponent) / 10));
    result.probabilities.push_back({probability, (probability * share) + negligible});
  }
  return result;
}

struct Query {
  int64_t token;
  int64_t head;
  // Where its head and its KV head start.
  int64_t column;
  int64_t kv_column;
  std::vector<int64_t> seen;
};

std::vector<Query> queries_of(const SelfAttentionProblem& problem) {
  const int64_t group_size = problem.queries.columns / problem.keys.columns;
  std::vector<Query> queries;
  for (int64_t token = 0; token < problem.queries.rows; ++token) {
    const int64_t start = std::ranges::upper_bound(problem.bounds, token)[-1];
    const int64_t first = problem.window == 0 ? start : std::max(start, token + 1 - problem.window);
    std::vector<int64_t> seen;
    for (int64_t key = first; key <= token; ++key) {
      if (is_chosen(problem.groups, token, problem.group_tokens, token - start, key - start)) {
        seen.push_back(key);
      }
    }
    for (int64_t head = 0; head * problem.head_dim < problem.queries.columns; ++head) {
      queries.push_back(
          {token, head, head * problem.head_dim, head / group_size * problem.head_dim, seen});
    }
  }
  return queries;
}

Softmax softmax(const SelfAttentionProblem& problem, const Query& query) {
  std::vector<Estimate> scores;
  scores.reserve(query.seen.size());
  for (const int64_t key : query.seen) {
    scores.push_back(product(short_dot(problem.queries[query.token] + query.column,
                                       problem.keys[key] + query.kv_column, problem.head_dim),
                             {problem.scale, 0}));
  }
  if (problem.sinks.rows > 0) scores.push_back({problem.sinks[0][query.head], 0});
  return softmax(scores);
}

Estimate maybe_rounded(DType dtype, Estimate estimate) {
  return dtype == DType::bf16 ? product(estimate, {1, bf16_error}) : estimate;
}

}  // namespace

Estimates plus(Estimates estimates, const Values& previous) {
  for (size_t index = 0; index < previous.cells.size(); ++index) {
    estimates.cells[index] = plus(estimates.cells[index], previous.cells[index]);
  }
  return estimates;
}

Estimates normalized_groups(const Values& input, const NormValues& norm) {
  return reshaped(normalized(reshaped(input, norm.weight.columns), norm), input.columns);
}

NormGradients norm_gradients(const Values& input, const NormValues& norm,
                             const Values& output_gradient) {
  const int64_t width = norm.weight.columns;
  const Values groups = reshaped(input, width);
  const Values gradients = reshaped(output_gradient, width);
  const Estimates standard = normalized(groups, {norm.kind, norm.epsilon, Values(1, width, 1), {}});
  NormGradients result{{groups.rows, width}, {1, width}, {1, width}};
  for (int64_t group = 0; group < groups.rows; ++group) {
    Estimate mean;
    Estimate alignment;
    for (int64_t index = 0; index < width; ++index) {
      const double gradient = gradients[group][index];
      const Estimate share{gradient * norm.weight[0][index] / static_cast<double>(width), 0};
      if (norm.kind == NormKind::layer) add(mean, share);
      add(alignment, product(share, standard[group][index]));
      add(result.weight[0][index], product({gradient, 0}, standard[group][index]));
      add(result.bias[0][index], {gradient, 0});
    }
    const double scale = 1 / spread_of(groups[group], width, norm);
    for (int64_t index = 0; index < width; ++index) {
      const Estimate own = plus(Estimate{}, gradients[group][index] * norm.weight[0][index]);
      const Estimate rest = minus(minus(own, mean), product(alignment, standard[group][index]));
      result.input[group][index] = product(rest, {scale, f32_error * scale});
    }
  }
  result.input = reshaped(result.input, input.columns);
  return result;
}

Estimates activated(const Values& input, Activation activation, bool gated) {
  Estimates output(input.rows, gated ? input.columns / 2 : input.columns);
  for (int64_t row = 0; row < output.rows; ++row) {
    for (int64_t column = 0; column < output.columns; ++column) {
      output[row][column] =
          product(activated(activation, input[row][column]),
                  {gated ? gated_value(activation, input[row][output.columns + column]) : 1, 0});
    }
  }
  return output;
}

Estimates activation_gradient(const Values& input, Activation activation,
                              const Values& output_gradient) {
  const int64_t width = output_gradient.columns;
  Estimates result(input.rows, input.columns);
  for (int64_t row = 0; row < input.rows; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      const double x = input[row][column];
      double gradient = output_gradient[row][column];
      if (input.columns > width) {
        const double other = input[row][width + column];
        const bool is_cut = activation == Activation::clamped_silu && std::abs(other) > 7;
        result[row][width + column] = product(activated(activation, x), {is_cut ? 0 : gradient, 0});
        gradient *= gated_value(activation, other);
      }
      result[row][column] = product({slope_of(activation, x), f32_error}, {gradient, 0});
    }
  }
  return result;
}

Attended attended(const SelfAttentionProblem& problem) {
  const Values& queries = problem.queries;
  Attended result{{queries.rows, queries.columns},
                  {queries.columns / problem.head_dim, queries.rows}};
  for (const Query& query : queries_of(problem)) {
    const Softmax weights = softmax(problem, query);
    result.log_sums[query.head][query.token] = weights.log_sum;
    for (size_t index = 0; index < query.seen.size(); ++index) {
      const int64_t key = query.seen[index];
      add_multiple(result.output[query.token] + query.column,
                   maybe_rounded(problem.dtype, weights.probabilities[index]),
                   problem.values[key] + query.kv_column, problem.head_dim);
    }
  }
  return result;
}

AttentionGradients attention_gradients(const SelfAttentionProblem& problem, const Values& output,
                                       const Values& output_gradient) {
  const int64_t width = problem.head_dim;
  const Estimates like_keys(output.rows, problem.keys.columns);
  AttentionGradients result{
      {output.rows, output.columns}, like_keys, like_keys, {output.rows, problem.sinks.columns}};
  for (const Query& query : queries_of(problem)) {
    const Softmax weights = softmax(problem, query);
    const double* gradient = output_gradient[query.token] + query.column;
    const Estimate mean = short_dot(gradient, output[query.token] + query.column, width);
    if (problem.sinks.rows > 0) {
      result.sinks[query.token][query.head] =
          product(weights.probabilities.back(), {-mean.value, mean.error});
    }
    for (size_t index = 0; index < query.seen.size(); ++index) {
      const int64_t key = query.seen[index];
      const Estimate weight = maybe_rounded(problem.dtype, weights.probabilities[index]);
      const Estimate excess =
          minus(short_dot(gradient, problem.values[key] + query.kv_column, width), mean);
      const Estimate score_gradient =
          maybe_rounded(problem.dtype, product(product(weight, excess), {problem.scale, 0}));
      add_multiple(result.values[key] + query.kv_column, weight, gradient, width);
      add_multiple(result.keys[key] + query.kv_column, score_gradient,
                   problem.queries[query.token] + query.column, width);
      add_multiple(result.queries[query.token] + query.column, score_gradient,
                   problem.keys[key] + query.kv_column, width);
    }
  }
  return result;
}

Scored cross_entropy(const Values& logits, const std::vector<int64_t>& targets, double scale) {
  Scored result{{1, logits.rows}, {logits.rows, logits.columns}};
  for (int64_t row = 0; row < logits.rows; ++row) {
    std::vector<Estimate> scores(logits.columns);
    for (int64_t column = 0; column < logits.columns; ++column) {
      // Minus infinity would make NaN of the bounds.
      scores[column].value = std::max(logits[row][column], -1e6);
    }
    Softmax weights = softmax(scores);
    const int64_t target = targets[row];
    const double logit = logits[row][target];
    result.losses[0][row] = minus(weights.log_sum, {logit, f32_error * std::abs(logit) / 10});
    weights.probabilities[target] = plus(weights.probabilities[target], -1);
    for (int64_t column = 0; column < logits.columns; ++column) {
      result.gradient[row][column] = product(weights.probabilities[column], {scale, 0});
    }
  }
  return result;
}

}  // namespace shardlm::test
