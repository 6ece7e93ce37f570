#include "formats/weights/fp8_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace shardlm {
namespace {

// Few enough to stay in a core's cache until they are widened.
constexpr int64_t values_in_read = int64_t{1} << 17;

// A sign, 4 bits of exponent with a bias of 7, and 3 of fraction. There is no infinity.
constexpr std::array<float, 256> e4m3_values = [] {
  std::array<float, 256> values{};
  for (unsigned bits = 0; bits < 128; ++bits) {
    const unsigned exponent = bits >> 3U;
    const unsigned steps = exponent == 0 ? bits : (8 + (bits & 7U)) << (exponent - 1);
    values.at(bits) = static_cast<float>(steps) * 0x1p-9F;
    values.at(bits + 128) = -values.at(bits);
  }
  values[127] = values[255] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

void read_scales(const StoredTensor& scales, int64_t first, std::span<float> target) {
  const int64_t element_bytes = scales.dtype ? size_of(*scales.dtype) : 1;
  std::vector<std::byte> stored(target.size() * element_bytes);
  scales.read(first * element_bytes, stored);
  if (scales.dtype) {
    widen(*scales.dtype, stored.data(), target);
    return;
  }
  std::ranges::transform(stored, target.begin(), [](std::byte exponent) {
    return std::ldexp(1.0F, std::to_integer<int>(exponent) - 127);
  });
}

void widen_row(std::span<const std::byte> row, std::span<const float> scales, size_t block_columns,
               std::byte* target) {
  size_t column = 0;
  for (const float scale : scales) {
    for (const size_t end = std::min(row.size(), column + block_columns); column < end; ++column) {
      const float value = e4m3_values[std::to_integer<uint8_t>(row[column])] * scale;
      std::memcpy(target + (column * sizeof(value)), &value, sizeof(value));
    }
  }
}

}  // namespace

void widen_fp8(std::span<const std::byte> values, float scale, float* target) {
  widen_row(values, {&scale, 1}, values.size(), reinterpret_cast<std::byte*>(target));
}

std::vector<int64_t> Fp8Tensor::expected_scales_shape() const {
  std::vector<int64_t> shape = values.shape;
  const size_t last = shape.size() - 1;
  shape.at(last - 1) = divide_up(shape.at(last - 1), block.rows);
  shape.at(last) = divide_up(shape.at(last), block.columns);
  return shape;
}

bool Fp8Tensor::has_one_scale() const {
  return scales.shape.empty() && expected_scales_shape() == std::vector<int64_t>{1, 1};
}

// The last two hold only an exponent.
bool Fp8Tensor::has_readable_scales() const {
  return scales.dtype || scales.dtype_name == "F8_E8M0" || scales.dtype_name == "U8";
}

void Fp8Tensor::read_rows(Range rows, std::span<std::byte> target) const {
  const int64_t columns = values.shape.back();
  const int64_t matrix_rows = values.shape.at(values.shape.size() - 2);
  const int64_t matrix = rows.begin / matrix_rows;
  const int64_t target_row_bytes = columns * size_of(DType::f32);
  invariant(rows.end <= (matrix + 1) * matrix_rows, "the rows are of one matrix");
  invariant(std::ssize(target) == rows.size() * target_row_bytes, "the target fits the rows");

  std::vector<float> row_scales(divide_up(columns, block.columns));
  std::vector<std::byte> stored;
  for (int64_t first = rows.begin; first < rows.end;) {
    const int64_t own_row = first % matrix_rows;
    const int64_t count = std::min({rows.end - first, block.rows - (own_row % block.rows),
                                    divide_up(values_in_read, columns)});
    const int64_t band = (matrix * divide_up(matrix_rows, block.rows)) + (own_row / block.rows);
    read_scales(scales, band * std::ssize(row_scales), row_scales);
    stored.resize(count * columns);
    values.read(first * columns, stored);
    for (int64_t row = 0; row < count; ++row, ++first) {
      widen_row(std::span(stored).subspan(row * columns, columns), row_scales, block.columns,
                &target[(first - rows.begin) * target_row_bytes]);
    }
  }
}

}  // namespace shardlm
