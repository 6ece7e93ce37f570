#include "model/weights/column_scales.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace shardlm {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::Pointwise;

// Row r is `row` times r % 3, so that some rows are zero.
class ScaledRows final : public ParameterSource {
 public:
  explicit ScaledRows(std::vector<float> row) : row_(std::move(row)) {}

  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    ASSERT_LE(rows.end, parameter.rows);
    std::vector<float> values;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (const float value : row_) {
        values.push_back(value * static_cast<float>(row % 3));
      }
    }
    ASSERT_EQ(values.size() * sizeof(float), target.size());
    std::memcpy(target.data(), values.data(), target.size());
  }

 private:
  std::vector<float> row_;
};

std::vector<float> column_scales_of(const std::vector<float>& row, int64_t rows) {
  ModelSpec spec;
  spec.parameters.push_back({.rows = rows, .columns = std::ssize(row)});
  return column_scales_of_weights(ScaledRows(row), spec, std::array<ParameterId, 1>{0});
}

TEST(ColumnScales, RaisesColumnsOfSmallWeightsUpToALimit) {
  // The mean size is 2.
  const std::array expected{1.0F, std::pow(0.5F, -0.75F), std::pow(2.5F, -0.75F),
                            std::pow(0.25F, -0.75F)};
  for (const int64_t rows : {2, 33, 129, 1000}) {
    EXPECT_THAT(column_scales_of({2, -1, 5, 0}, rows), Pointwise(FloatNear(1e-4F), expected))
        << rows;
  }
}

TEST(ColumnScales, IsEvenWhenTheWeightsTellNothing) {
  EXPECT_THAT(column_scales_of({0, 0, 0}, 50), Each(1.0F));
  EXPECT_THAT(column_scales_of({1, std::numeric_limits<float>::infinity(), 3}, 50), Each(1.0F));
  EXPECT_THAT(column_scales_of({1, std::numeric_limits<float>::quiet_NaN(), 3}, 50), Each(1.0F));
}

std::vector<float> column_scales_for(const std::vector<float>& row, std::vector<float> inputs) {
  ModelSpec spec;
  spec.parameters.push_back({.rows = 50, .columns = std::ssize(row)});
  return column_scales_of_inputs(ScaledRows(row), spec, std::array<ParameterId, 1>{0},
                                 std::move(inputs));
}

TEST(ColumnScales, ItsSquareIsTheInputsSizeOverTheWeights) {
  // With three tenths of the median, the inputs' squares are 1.3, 1.3 and 16 times that.
  const std::vector<float> scales = column_scales_for({1, -4, 1}, {1, 1, 20.5});
  EXPECT_NEAR(scales[1] / scales[0], 0.5, 1e-5);
  EXPECT_NEAR(scales[2] / scales[0], 2, 1e-5);
}

TEST(ColumnScales, StaysPositiveForColumnsWithNoInputOrNoWeights) {
  const auto is_usable = testing::AllOf(testing::Gt(0.01F), testing::Lt(100.0F));
  EXPECT_THAT(column_scales_for({1, 0, 1}, {0, 0, 9}), Each(is_usable));
  EXPECT_THAT(column_scales_for({0, 0, 0}, {0, 0, 0}), Each(1.0F));
}

}  // namespace
}  // namespace shardlm
