// Dequantize against Embed, which unpacks a row at a time by other code.
#include <cmath>
#include <numeric>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

Matrix any_quantized_matrix(Rig& rig, const MatrixShape& shape, Random& random) {
  if (!is_coded(shape.format)) {
    Values scales = random.values(1, shape.columns);
    for (double& scale : scales.cells) {
      scale = std::abs(scale);
    }
    const Tensor column_scales = rig.input(scales, DType::f32, Layout::dense);
    return rig.matrix(shape, random.values(shape.outputs, shape.columns), DType::f32, random,
                      random.coin() ? column_scales.row<float>(0) : nullptr);
  }
  const Matrix matrix{shape, rig.allocate(shape.bytes(), MemoryUse::dense)};
  // Without that bit, either half is a finite scale.
  for (uint16_t& half : std::span(reinterpret_cast<uint16_t*>(matrix.data), shape.bytes() / 2)) {
    half = static_cast<uint16_t>(random.between(0, 0xFFFF) & ~0x4000);
  }
  return matrix;
}

void check_dequantize(Rig& rig, WeightFormat format, Random& random) {
  const int64_t columns = is_coded(format)
                              ? random.between(1, 5) * traits_of(format).padding_columns
                              : random.between(1, 700);
  const Matrix matrix = any_quantized_matrix(rig, {random.between(1, 80), columns, format}, random);
  const int64_t first = random.between(0, matrix.shape.outputs - 1) / strip_rows * strip_rows;
  std::vector<int64_t> ids(matrix.shape.outputs - first);
  std::iota(ids.begin(), ids.end(), first);
  const Embed embed{.table = matrix,
                    .ids = rig.input(row_of(ids), DType::i32, Layout::dense),
                    .output = rig.output(std::ssize(ids), columns, DType::f32, Layout::dense)};
  rig.queue().run(embed);
  const Values rows = rig.read(embed.output);

  const DType narrow = any_narrow(random);
  const Dequantize kernel{matrix, first,
                          rig.output(columns, rows.rows, narrow, any_layout(random))};
  rig.queue().run(kernel);
  Estimates expected(columns, rows.rows);
  for (int64_t row = 0; row < rows.rows; ++row) {
    const auto [least, most] = std::minmax_element(rows[row], rows[row + 1]);
    for (int64_t column = 0; column < columns; ++column) {
      const Estimate weight{rows[row][column], f32_error * std::max(-*least, *most)};
      expected[column][row] = narrow == DType::f32 ? weight : rounded_to_bf16(weight);
    }
  }
  EXPECT_TRUE(within(rig.read(kernel.output), expected));
}

TEST_P(HostKernels, DequantizeGivesEachFormatsRowsAsColumns) {
  for (size_t index = 0; index < weight_formats.size(); ++index) {
    const auto format = static_cast<WeightFormat>(index);
    if (!is_quantized(format)) continue;
    SCOPED_TRACE(name_of(format));
    with_seeds_twice(is_coded(format) ? 2 : 8,
                     [&](Random& random) { check_dequantize(rig(), format, random); });
  }
}

}  // namespace
}  // namespace shardlm::test
