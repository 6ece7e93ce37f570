#include "model/weights/column_scales.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/parameters/float_rows.h"

namespace shardlm {
namespace {

constexpr int64_t sampled_runs = 4;
constexpr int64_t rows_in_run = 32;
// Sizes are only a hint, so none counts as less than this share of the mean.
constexpr float least_share = 0.25F;

// The root of each size's share of the mean.
std::vector<float> roots_of_shares(std::vector<float> sizes, float least = least_share) {
  const float mean =
      std::accumulate(sizes.begin(), sizes.end(), 0.0F) / static_cast<float>(sizes.size());
  const bool is_usable = mean > 0 && std::isfinite(mean);
  for (float& size : sizes) {
    size = is_usable ? std::sqrt(std::max(size / mean, least)) : 1;
  }
  return sizes;
}

// The root of the mean square of each column, but for a common factor.
std::vector<float> column_sizes(const ParameterSource& source, const ModelSpec& spec,
                                std::span<const ParameterId> matrices) {
  const int64_t columns = spec.parameters.at(matrices.front()).columns;
  std::vector<float> sizes(columns);
  std::vector<float> values;
  for (const ParameterId id : matrices) {
    const Parameter& matrix = spec.parameters.at(id);
    const int64_t stride = std::max(rows_in_run, divide_up(matrix.rows, sampled_runs));
    for (int64_t first = 0; first < matrix.rows; first += stride) {
      const Range rows{first, std::min(matrix.rows, first + rows_in_run)};
      values.resize(rows.size() * columns);
      read_float_rows(source, matrix, rows, values);
      for (int64_t row = 0; row < rows.size(); ++row) {
        add_square_shares(std::span(values).subspan(row * columns, columns), sizes);
      }
    }
  }
  for (float& size : sizes) {
    size = std::sqrt(size);
  }
  return sizes;
}

}  // namespace

std::vector<float> column_scales_after_norm(const ParameterSource& source,
                                            const Parameter& norm_weight) {
  std::vector<float> sizes(norm_weight.rows);
  read_float_rows(source, norm_weight, {0, norm_weight.rows}, sizes);
  for (float& size : sizes) {
    size = std::abs(size + norm_weight.offset);
  }
  // Roots share the rounding evenly between the matrix and its input.
  return roots_of_shares(std::move(sizes));
}

std::vector<float> column_scales_of_weights(const ParameterSource& source, const ModelSpec& spec,
                                            std::span<const ParameterId> matrices) {
  // A power of -3/4 lost the least on real models. Unlike pow, roots round alike on every host.
  std::vector<float> column_scales = roots_of_shares(column_sizes(source, spec, matrices));
  for (float& root : column_scales) {
    root = 1 / (root * std::sqrt(root));
  }
  return column_scales;
}

void add_square_shares(std::span<const float> row, std::span<float> sums) {
  const float square = std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0F);
  if (!std::isnormal(square)) return;
  const float inverse = 1 / square;
  for (size_t column = 0; column < row.size(); ++column) {
    sums[column] += row[column] * row[column] * inverse;
  }
}

// Mixing spreads a block's error evenly. For scales s, weights w and inputs x, an output's is then
// in proportion to sum(w^2 s^2) sum(x^2 / s^2), which is least for s^2 = x / w.
std::vector<float> column_scales_of_inputs(const ParameterSource& source, const ModelSpec& spec,
                                           std::span<const ParameterId> matrices,
                                           std::vector<float> input_sums) {
  // A column that a short text left quiet may be in use in another.
  constexpr float unseen_share_of_median = 0.3F;
  constexpr float least_size = 0.05F;
  std::vector<float> ordered = input_sums;
  const auto median = ordered.begin() + (std::ssize(ordered) / 2);
  std::ranges::nth_element(ordered, median);
  for (float& size : input_sums) {
    size = std::sqrt(size + (unseen_share_of_median * *median));
  }
  std::vector<float> column_scales = roots_of_shares(std::move(input_sums), least_size);
  const std::vector<float> weights =
      roots_of_shares(column_sizes(source, spec, matrices), least_size);
  for (size_t column = 0; column < weights.size(); ++column) {
    column_scales[column] /= weights[column];
  }
  return column_scales;
}

}  // namespace shardlm
