// TransposeWeights against Embed, which unpacks a row at a time by other code.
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

Values rows_in(Rig& rig, const Matrix& matrix, Range rows) {
  std::vector<int64_t> ids(rows.size());
  std::iota(ids.begin(), ids.end(), rows.begin);
  const Embed embed{
      .table = matrix,
      .ids = rig.input(row_of(ids), DType::i32, Layout::dense),
      .output = rig.output(rows.size(), matrix.shape.columns, DType::f32, Layout::dense)};
  rig.queue().run(embed);
  return rig.read(embed.output);
}

void check_transpose(Rig& rig, WeightFormat format, Random& random) {
  const int64_t columns = is_coded(format)
                              ? random.between(1, 2) * traits_of(format).padding_columns
                              : random.between(1, 400);
  // A coded matrix is all random bits, so it can have no rows of padding, which must be zeros.
  const int64_t outputs =
      round_up(random.between(1, random.coin() ? 80 : 500), is_coded(format) ? strip_rows : 1);
  const Matrix matrix = any_quantized_matrix(rig, {outputs, columns, format}, random);
  const Range rows{random.between(0, outputs / 4) / strip_rows * strip_rows, outputs};
  const MatrixShape shape{columns, rows.size(), WeightFormat::q8};
  const Matrix transposed{shape, rig.allocate(shape.bytes(), MemoryUse::dense)};
  std::fill_n(transposed.data, shape.bytes(), std::byte{0xFF});
  rig.queue().run(TransposeWeights{matrix, rows.begin, transposed});

  const Values expected = rows_in(rig, matrix, rows);
  const Values found = rows_in(rig, transposed, {0, columns});
  for (int64_t column = 0; column < columns; ++column) {
    double error = 0;
    double size = 0;
    for (int64_t row = 0; row < rows.size(); ++row) {
      error += std::pow(found[column][row] - expected[row][column], 2);
      size += std::pow(expected[row][column], 2);
    }
    // Half a step is a 254th of a block's largest value, which is a few times its usual one.
    ASSERT_LE(std::sqrt(error), (0.015 * std::sqrt(size)) + 1e-6) << column;
  }
}

TEST_P(HostKernels, TransposeWeightsGivesEachFormatsRowsAsColumns) {
  for (size_t index = 0; index < weight_formats.size(); ++index) {
    const auto format = static_cast<WeightFormat>(index);
    if (!is_quantized(format)) continue;
    SCOPED_TRACE(name_of(format));
    with_seeds_twice(is_coded(format) ? 1 : 5,
                     [&](Random& random) { check_transpose(rig(), format, random); });
  }
}

}  // namespace
}  // namespace shardlm::test
