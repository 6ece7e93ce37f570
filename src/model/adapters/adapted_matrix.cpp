#include "model/adapters/adapted_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

// The sums of this many columns stay in registers.
constexpr int64_t tile_columns = 32;
using Tile = std::array<float, tile_columns>;

// The columns in tiles, with each tile's rows together. The last is padded with zeros.
std::vector<Tile> read_tiles(const StoredMatrix& factor) {
  const int64_t columns = factor.columns();
  const std::vector<float> values = factor.read();
  std::vector<Tile> tiles(divide_up(columns, tile_columns) * factor.rows());
  auto tile = tiles.begin();
  for (int64_t first = 0; first < columns; first += tile_columns) {
    for (int64_t row = 0; row < factor.rows(); ++row, ++tile) {
      std::copy_n(&values[(row * columns) + first], std::min(tile_columns, columns - first),
                  tile->begin());
    }
  }
  return tiles;
}

// Each element is summed on its own, in the order of the rank.
void add_product(std::span<const float> left_row, const Tile* tiles, std::span<float> row) {
  for (int64_t first = 0; first < std::ssize(row); first += tile_columns) {
    Tile sums{};
    for (const float factor : left_row) {
      const Tile& tile = *tiles++;
      for (size_t column = 0; column < tile_columns; ++column) {
        sums[column] += factor * tile[column];
      }
    }
    const int64_t count = std::min(tile_columns, std::ssize(row) - first);
    for (int64_t column = 0; column < count; ++column) {
      row[first + column] += sums[column];
    }
  }
}

void scale_all(std::span<float> values, float factor) {
  for (float& value : values) {
    value *= factor;
  }
}

void scale_each_row(std::span<float> values, std::span<const float> factors) {
  for (size_t row = 0; row < factors.size(); ++row) {
    const size_t columns = values.size() / factors.size();
    scale_all(values.subspan(row * columns, columns), factors[row]);
  }
}

}  // namespace

AdaptedMatrix::AdaptedMatrix(std::string name, RowReader weights, SavedModule saved)
    : name_(std::move(name)),
      weights_(std::move(weights)),
      saved_(std::move(saved)),
      gains_(saved_.magnitudes ? saved_.b.rows() : 0, std::numeric_limits<float>::quiet_NaN()) {}

std::vector<float> AdaptedMatrix::read_merged(Range rows) const {
  return finite(times_gains(read_sums(rows), rows));
}

std::vector<float> AdaptedMatrix::read_weights(Range rows) const {
  return times_gains(weights_(rows), rows);
}

std::vector<float> AdaptedMatrix::read_b(Range outputs) const {
  std::vector<float> values = saved_.b.read_rows(outputs);
  scale_all(values, saved_.module.scale);
  if (saved_.magnitudes) scale_each_row(values, gains(outputs));
  return values;
}

// A table has a column for each output, so its term is transposed.
std::vector<float> AdaptedMatrix::read_sums(Range rows) const {
  const int64_t rank = saved_.module.rank();
  const std::vector<Tile> right = read_tiles(is_lookup() ? saved_.b.transposed() : saved_.a);
  std::vector<float> left = (is_lookup() ? saved_.a : saved_.b).read_rows(rows);
  scale_all(left, saved_.module.scale);
  std::vector<float> values = weights_(rows);
  for (int64_t row = 0; row < rows.size(); ++row) {
    add_product(std::span(left).subspan(row * rank, rank), right.data(),
                std::span(values).subspan(row * columns(), columns()));
  }
  return values;
}

std::vector<double> AdaptedMatrix::sum_squares(Range outputs) const {
  const int64_t piece_rows = divide_up(mebibyte, columns());
  const Range rows = is_lookup() ? Range{0, saved_.a.rows()} : outputs;
  std::vector<double> squares(outputs.size());
  for (int64_t first = rows.begin; first < rows.end; first += piece_rows) {
    const Range piece{first, std::min(rows.end, first + piece_rows)};
    const std::vector<float> sums = read_sums(piece);
    const float* value = sums.data();
    for (int64_t row = piece.begin; row < piece.end; ++row) {
      for (int64_t column = 0; column < columns(); ++column, ++value) {
        squares[is_lookup() ? column : row - rows.begin] += double{*value} * *value;
      }
    }
  }
  return squares;
}

std::vector<float> AdaptedMatrix::gains(Range outputs) const {
  const std::scoped_lock lock(mutex_);
  const std::span known = std::span(gains_).subspan(outputs.begin, outputs.size());
  const auto is_missing = [](float gain) { return std::isnan(gain); };
  if (saved_.magnitudes && std::ranges::any_of(known, is_missing)) {
    const Range needed = is_lookup() ? Range{0, columns()} : outputs;
    const std::vector<double> squares = sum_squares(needed);
    std::vector<float> values = saved_.magnitudes->read_rows(needed);
    for (size_t index = 0; index < values.size(); ++index) {
      values[index] = static_cast<float>(values[index] / std::sqrt(squares[index]));
    }
    std::ranges::copy(finite(std::move(values)), gains_.begin() + needed.begin);
  }
  return {known.begin(), known.end()};
}

std::vector<float> AdaptedMatrix::times_gains(std::vector<float> values, Range rows) const {
  if (!saved_.magnitudes) return values;
  if (!is_lookup()) {
    scale_each_row(values, gains(rows));
    return values;
  }
  const std::vector<float> by_column = gains({0, columns()});
  for (size_t first = 0; first < values.size(); first += by_column.size()) {
    for (size_t column = 0; column < by_column.size(); ++column) {
      values[first + column] *= by_column[column];
    }
  }
  return values;
}

std::vector<float> AdaptedMatrix::finite(std::vector<float> values) const {
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw InputError(
        "{} is not finite with the adapter added; check the model and the adapter's lora_alpha",
        name_);
  }
  return values;
}

}  // namespace shardlm
