#include "unit/device/problems.h"

#include <cmath>
#include <utility>

namespace shardlm::test {
namespace {

NormValues random_norm(NormKind kind, bool with_bias, int64_t width, Random& random) {
  if (kind == NormKind::none) return {};
  // The larger epsilon is there to show in the result.
  return {.kind = kind,
          .epsilon = random.pick({1e-5F, 0.1F}),
          .weight = random.values(1, width, 1.25),
          .bias = with_bias ? random.values(1, width, 0.25) : Values()};
}

// Each token has a size and a mean of its own, so that no other token's statistics fit it.
Values random_input(const LinearShape& shape, Random& random) {
  Values input = random.values(shape.tokens, shape.matrix.columns);
  for (int64_t token = 0; token < input.rows; ++token) {
    const double size = random.real(0.5, 2);
    const double mean = random.real(-0.25, 0.25);
    for (int64_t column = 0; column < input.columns; ++column) {
      input[token][column] = size * (input[token][column] + mean);
    }
  }
  return rounded(std::move(input), shape.input_dtype);
}

}  // namespace

LinearShape random_linear_shape(int64_t tokens, int64_t outputs, int64_t columns,
                                WeightFormat format, Random& random) {
  LinearShape shape{.tokens = tokens, .matrix = {outputs, columns, format, random.coin()}};
  shape.norm = random.pick({NormKind::none, NormKind::rms, NormKind::layer});
  shape.norm_bias = shape.norm == NormKind::layer && random.coin();
  shape.bias = random.coin();
  shape.activation = random.pick({Activation::none, Activation::none, Activation::relu,
                                  Activation::gelu, Activation::gelu_tanh, Activation::silu});
  shape.accumulate = random.coin();
  if (shape.norm == NormKind::none && random.coin()) shape.input_dtype = DType::bf16;
  if (!shape.accumulate && random.coin()) shape.output_dtype = DType::bf16;
  shape.source_dtype = random.pick({DType::f32, DType::f16, DType::bf16});
  shape.input_layout = any_layout(random);
  shape.output_layout = any_layout(random);
  return shape;
}

LinearProblem random_problem(const LinearShape& shape, Random& random) {
  const MatrixShape& matrix = shape.matrix;
  const double weight_size = shape.gain / std::sqrt(static_cast<double>(matrix.columns));
  return {.shape = shape,
          .input = random_input(shape, random),
          .norm = random_norm(shape.norm, shape.norm_bias, matrix.columns, random),
          .weights = rounded(random.values(matrix.rows(), matrix.columns, weight_size),
                             shape.source_dtype),
          .bias = shape.bias ? random.values(1, matrix.rows()) : Values(),
          .previous = shape.accumulate ? random.values(shape.tokens, matrix.outputs) : Values()};
}

std::ostream& operator<<(std::ostream& stream, const LinearShape& shape) {
  return stream << "tokens " << shape.tokens << ", outputs " << shape.matrix.outputs << ", columns "
                << shape.matrix.columns << ", weights " << name_of(shape.matrix.format) << " from "
                << name_of(shape.source_dtype) << ", gated " << shape.matrix.gated << ", norm "
                << static_cast<int>(shape.norm) << ", norm bias " << shape.norm_bias << ", bias "
                << shape.bias << ", activation " << static_cast<int>(shape.activation)
                << ", accumulate " << shape.accumulate << ", input " << name_of(shape.input_dtype)
                << " in layout " << static_cast<int>(shape.input_layout) << ", output "
                << name_of(shape.output_dtype) << " in layout "
                << static_cast<int>(shape.output_layout) << ", gain " << shape.gain;
}

float AttentionShape::scale() const {
  return static_cast<float>(sharpness / std::sqrt(static_cast<double>(head_dim)));
}

AttentionShape random_attention_shape(int64_t query_heads, int64_t head_dim, DType dtype,
                                      Random& random) {
  AttentionShape shape{
      .query_heads = query_heads, .head_dim = head_dim, .dtype = dtype, .output_dtype = dtype};
  shape.group_size = random.between(1, 4);
  shape.group_offset = random.between(0, shape.group_size - 1);
  shape.pairs = random.pick<int64_t>({0, head_dim / 2, head_dim / 2, head_dim / 4, 3});
  shape.window = random.coin() ? 0 : random.between(2, 2 * page_tokens);
  shape.query_norm = random.pick({NormKind::none, NormKind::rms});
  shape.key_norm = random.pick({NormKind::none, NormKind::rms});
  shape.sharpness = random.pick({0.25, 1.0, 3.0});
  shape.layout = any_layout(random);
  return shape;
}

Sequence random_sequence(const AttentionShape& shape, Range positions, Random& random) {
  Sequence sequence{positions, random.values(positions.end, shape.qkv_columns()),
                    Values(positions.end, 2 * shape.pairs)};
  const double faint = 0.25 / static_cast<double>(shape.head_dim);
  for (int64_t position = 0; position < positions.end; ++position) {
    // One element of each value stands out. An output element then rests on few positions, and
    // losing one of them shows even among thousands and in bf16.
    for (int64_t head = 0; head < shape.kv_heads(); ++head) {
      double* value = sequence.qkv[position] + shape.value_column(head);
      for (int64_t index = 0; index < shape.head_dim; ++index) {
        if (index == (position + head) % shape.head_dim) continue;
        value[index] = static_cast<float>(value[index] * faint);
      }
    }
    for (int64_t pair = 0; pair < shape.pairs; ++pair) {
      const double angle = random.real(-3, 3);
      sequence.rotation[position][pair] = static_cast<float>(1.1 * std::cos(angle));
      sequence.rotation[position][shape.pairs + pair] = static_cast<float>(1.1 * std::sin(angle));
    }
  }
  return sequence;
}

AttentionProblem random_problem(const AttentionShape& shape, const std::vector<Range>& sequences,
                                Random& random) {
  AttentionProblem problem{
      .shape = shape,
      .query_norm = random_norm(shape.query_norm, false, shape.head_dim, random),
      .key_norm = random_norm(shape.key_norm, false, shape.head_dim, random)};
  for (const Range positions : sequences) {
    problem.sequences.push_back(random_sequence(shape, positions, random));
  }
  return problem;
}

Values random_groups(int64_t tokens, int64_t group_tokens, int64_t chosen, Random& random) {
  Values groups(tokens, chosen + 1, -1e6);
  for (int64_t position = 0; position < tokens; ++position) {
    const int64_t complete = (position + 1) / group_tokens;
    if (complete <= chosen) continue;
    std::copy_n(random.permutation(complete).begin(), chosen, groups[position]);
    std::sort(groups[position], groups[position] + chosen);
    groups[position][chosen] = static_cast<double>(complete);
  }
  return groups;
}

bool is_chosen(const Values& groups, int64_t row, int64_t group_tokens, int64_t own_position,
               int64_t position) {
  if (groups.rows == 0 || (own_position + 1) / group_tokens < groups.columns) return true;
  return std::binary_search(groups[row], groups[row] + groups.columns, position / group_tokens);
}

std::ostream& operator<<(std::ostream& stream, const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  stream << "query heads " << shape.query_heads << ", group size " << shape.group_size
         << ", group offset " << shape.group_offset << ", head_dim " << shape.head_dim << ", cache "
         << name_of(shape.dtype) << ", output " << name_of(shape.output_dtype) << ", pairs "
         << shape.pairs << ", window " << shape.window << ", query norm "
         << static_cast<int>(shape.query_norm) << ", key norm " << static_cast<int>(shape.key_norm)
         << ", sharpness " << shape.sharpness << ", layout " << static_cast<int>(shape.layout)
         << ", groups of " << problem.group_tokens << ", positions";
  for (const Sequence& sequence : problem.sequences) {
    stream << " [" << sequence.positions.begin << ", " << sequence.positions.end << ")";
  }
  return stream;
}

}  // namespace shardlm::test
