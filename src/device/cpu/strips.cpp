#include "device/cpu/strips.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace shardlm {
namespace {

// Rows are packed in pieces whose lines stay in the first-level cache until all 16 lanes are full.
constexpr int64_t piece_columns = 256;

// The lane that holds a row's first column.
std::byte* first_lane(const Matrix& matrix, int64_t row) {
  const auto [strip, lane] = find_row(matrix, row);
  return strip + (lane * lane_bytes);
}

void spread_over_lines(std::span<const std::byte> source, std::byte* lane) {
  const std::byte* next = source.data();
  for (size_t count = source.size() / lane_bytes; count > 0; --count) {
    std::memcpy(lane, next, lane_bytes);
    next += lane_bytes;
    lane += line_bytes;
  }
  if (source.size() % lane_bytes != 0) std::memcpy(lane, next, source.size() % lane_bytes);
}

void pack_piece(const Tensor& piece, DType stored, std::byte* lane) {
  const auto count = static_cast<size_t>(piece.columns);
  if (piece.dtype == stored) {
    spread_over_lines({piece.data, count * size_of(stored)}, lane);
    return;
  }
  std::array<float, piece_columns> wide;
  widen(piece.dtype, piece.data, {wide.data(), count});
  if (stored == DType::f32) {
    spread_over_lines(std::as_bytes(std::span(wide.data(), count)), lane);
    return;
  }
  std::array<uint16_t, piece_columns> narrow;
  std::transform(wide.data(), wide.data() + count, narrow.data(), bf16_from_float);
  spread_over_lines(std::as_bytes(std::span(narrow.data(), count)), lane);
}

}  // namespace

RowPlace find_row(const Matrix& matrix, int64_t row) {
  const MatrixShape& shape = matrix.shape;
  const int64_t output = row % shape.outputs;
  const int64_t strip = (output / strip_rows * (shape.gated ? 2 : 1)) + (row / shape.outputs);
  return {matrix.data + (strip * shape.strip_bytes()), output % strip_rows};
}

void pack_rows(const Tensor& rows, const Matrix& matrix, int64_t first_row) {
  const DType stored = activation_dtype(matrix.shape.format);
  for (int64_t column = 0; column < rows.columns; column += piece_columns) {
    const Tensor pieces =
        rows.slice_columns({column, std::min(rows.columns, column + piece_columns)});
    const int64_t line = column * size_of(stored) / lane_bytes;
    for (int64_t row = 0; row < rows.rows; ++row) {
      pack_piece(pieces.slice_rows({row, row + 1}), stored,
                 first_lane(matrix, first_row + row) + (line * line_bytes));
    }
  }
}

void add_row(const Matrix& matrix, int64_t row, float* target) {
  const std::byte* lane = first_lane(matrix, row);
  for (int64_t column = 0; column < matrix.shape.columns; ++column) {
    target[column] += matrix.shape.format == WeightFormat::f32
                          ? reinterpret_cast<const float*>(lane)[strip_offset<float>(0, column, 0)]
                          : float_from_bf16(reinterpret_cast<const uint16_t*>(
                                lane)[strip_offset<uint16_t>(0, column, 0)]);
  }
}

}  // namespace shardlm
