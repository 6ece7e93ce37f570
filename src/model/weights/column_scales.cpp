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
std::vector<float> roots_of_shares(std::vector<float> sizes) {
  const float mean =
      std::accumulate(sizes.begin(), sizes.end(), 0.0F) / static_cast<float>(sizes.size());
  const bool is_usable = mean > 0 && std::isfinite(mean);
  for (float& size : sizes) {
    size = is_usable ? std::sqrt(std::max(size / mean, least_share)) : 1;
  }
  return sizes;
}

// Every row counts alike, however large its weights are.
void add_squares(std::span<const float> row, std::span<float> sums) {
  const float square = std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0F);
  if (!std::isnormal(square)) return;
  const float inverse = 1 / square;
  for (size_t column = 0; column < row.size(); ++column) {
    sums[column] += row[column] * row[column] * inverse;
  }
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
        add_squares(std::span(values).subspan(row * columns, columns), sizes);
      }
    }
  }
  for (float& size : sizes) {
    size = std::sqrt(size);
  }
  // A power of -3/4 lost the least on real models. Unlike pow, roots round alike on every host.
  std::vector<float> column_scales = roots_of_shares(std::move(sizes));
  for (float& root : column_scales) {
    root = 1 / (root * std::sqrt(root));
  }
  return column_scales;
}

}  // namespace shardlm
