// Quantized matrices: what they store, and Linear on them against a plain product with that and
// against the CPU.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "device/cpu/cpu_device.h"
#include "device/quantization.h"
#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

// The values that the device keeps for these rows.
Values stored(Rig& rig, WeightFormat format, const Values& rows, Random& random,
              const float* column_scales = nullptr) {
  std::vector<int64_t> ids(rows.rows);
  std::iota(ids.begin(), ids.end(), 0);
  const Embed kernel{.table = rig.matrix({rows.rows, rows.columns, format}, rows, DType::f32,
                                         random, column_scales),
                     .ids = rig.input(row_of(ids), DType::i32, Layout::dense),
                     .output = rig.output(rows.rows, rows.columns, DType::f32, Layout::dense)};
  rig.queue().run(kernel);
  return rig.read(kernel.output);
}

template <class Visit>
void for_each_block(Values& values, int64_t length, const Visit& visit) {
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t first = 0; first < values.columns; first += length) {
      visit(std::span(values[row] + first, std::min(length, values.columns - first)));
    }
  }
}

// The values that mixing turns into these. They must be whole groups.
Values unmixed(Values values) {
  for_each_block(values, block_columns, [&](std::span<double> block) {
    const std::vector<double> before(block.begin(), block.end());
    const size_t order = block.size() == 192 ? 64 : block.size();
    for (size_t row = 0; row < block.size(); ++row) {
      double sum = 0;
      for (size_t column = 0; column < order; ++column) {
        sum += before[(row / order * order) + column] *
               (std::popcount(row & column) % 2 == 0 ? 1 : -1);
      }
      block[row] = (flips_sign(row) ? -sum : sum) / static_cast<double>(order);
    }
  });
  return values;
}

// To nearest, with the extreme of each `length` values at `extreme_level`.
Values plainly_rounded(Values values, int64_t length, double extreme_level, double most_level) {
  for_each_block(values, length, [&](std::span<double> block) {
    const double extreme = std::ranges::max(block, {}, [](double each) { return std::abs(each); });
    const double step = extreme / extreme_level;
    for (double& value : block) {
      value = std::min(std::round(value / step), most_level) * step;
    }
  });
  return values;
}

// Bell-shaped, as trained weights are.
Values random_rows(int64_t columns, Random& random) {
  Values rows(40, columns);
  const double size = random.pick({1e-6, 0.02, 30.0});
  for (double& value : rows.cells) {
    for (int term = 0; term < 12; ++term) {
      value += size * random.real(-1, 1);
    }
  }
  return rounded(rows, DType::f32);
}

double squared_error(const Values& left, const Values& right) {
  return std::inner_product(left.cells.begin(), left.cells.end(), right.cells.begin(), 0.0,
                            std::plus{}, [](double a, double b) { return (a - b) * (a - b); });
}

TEST_P(Kernels, Q8AndQ6RoundMixedWeightsToNearest) {
  for (const WeightFormat format : {WeightFormat::q8, WeightFormat::q6}) {
    with_seeds(4, [&](Random& random) {
      const Values mixed = random_rows(group_columns * random.between(1, 9), random);
      const double top = traits_of(format).highest_code;
      const double least =
          squared_error(unmixed(plainly_rounded(mixed, block_columns, top, top)), unmixed(mixed));
      const Values rows = rounded(unmixed(mixed), DType::f32);
      EXPECT_NEAR(squared_error(stored(rig(), format, rows, random), rows), least, 1e-3 * least)
          << name_of(format);
    });
  }
}

TEST_P(Kernels, Q4LosesLessThanAScaleForEach32Weights) {
  with_seeds(8, [&](Random& random) {
    const Values rows = random_rows(group_columns * random.between(2, 9), random);
    EXPECT_LT(squared_error(stored(rig(), WeightFormat::q4, rows, random), rows),
              0.85 * squared_error(plainly_rounded(rows, 32, -8, 7), rows));
  });
}

// Weights for the large columns' inputs are kept finer, and the product still means the same.
TEST_P(Kernels, ColumnScalesMoveRoundingAwayFromLargeInputs) {
  for (const WeightFormat format : quantized_formats) {
    with_seeds(2, [&](Random& random) {
      LinearProblem problem =
          random_problem({.tokens = 8, .matrix = {200, 300, WeightFormat::f32}}, random);
      Values column_scales(1, 300);
      for (int64_t column = 0; column < column_scales.columns; ++column) {
        column_scales[0][column] = column % 70 == 5 ? 8 : 1;
        for (int64_t token = 0; token < problem.input.rows; ++token) {
          problem.input[token][column] *= column_scales[0][column] * column_scales[0][column];
        }
      }
      const Values exact = solve(rig(), problem, random);
      const auto error_with = [&](const float* factors) {
        const Linear kernel{.input = rig().input(problem.input, DType::f32, Layout::dense),
                            .weights = rig().matrix({200, 300, format}, problem.weights, DType::f32,
                                                    random, factors),
                            .output = rig().output(8, 200, DType::f32, Layout::dense)};
        rig().queue().run(kernel);
        return squared_error(rig().read(kernel.output), exact);
      };
      const float* factors = rig().input(column_scales, DType::f32, Layout::dense).row<float>(0);
      EXPECT_LT(error_with(factors), 0.2 * error_with(nullptr)) << name_of(format);
      EXPECT_LT(
          squared_error(stored(rig(), format, problem.weights, random, factors), problem.weights),
          0.02 * squared_error(problem.weights, Values(200, 300)));
    });
  }
}

TEST_P(Kernels, QuantizingKeepsZerosAndHidesNoDamage) {
  for (const WeightFormat format : quantized_formats) {
    with_seed([&](Random& random) {
      Values rows(4, 40);
      rows[1][3] = 1e-35;
      rows[2][3] = std::numeric_limits<double>::infinity();
      rows[3][3] = std::numeric_limits<double>::quiet_NaN();
      const Values kept = stored(rig(), format, rows, random);
      EXPECT_TRUE(same_values(kept.slice_rows({0, 2}), Values(2, 40)));
      EXPECT_FALSE(std::isfinite(kept[2][3]) || std::isfinite(kept[3][3]));
    });
  }
}

// Once mixed, its input is a whole number of steps from zero, so rounding it to 8 bits changes
// nothing.
LinearProblem exact_problem(int64_t tokens, WeightFormat format, Random& random) {
  LinearShape shape = random_linear_shape(tokens, awkward_size(100, random),
                                          awkward_size(700, random), format, random);
  shape.norm = NormKind::none;
  shape.norm_bias = false;
  shape.matrix.columns = round_up(shape.matrix.columns, group_columns);
  shape.input_dtype = DType::f32;
  LinearProblem problem = random_problem(shape, random);
  for_each_block(problem.input, block_columns, [&](std::span<double> block) {
    const double step = random.pick({0x1p-5, 0x1p-4, 0x1p-3});
    const bool is_extreme = random.between(0, 3) == 0;
    for (double& value : block) {
      value = step * static_cast<double>(is_extreme ? 127 : random.between(-127, 127));
    }
    block[random.between(0, std::ssize(block) - 1)] = step * random.pick({-127, 127});
  });
  problem.input = unmixed(problem.input);
  return problem;
}

TEST_P(Kernels, LinearIsRightForQuantizedWeights) {
  use_threads(2);
  for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 11, 14, 32, 51, 133, 300}) {
    for (const WeightFormat format : quantized_formats) {
      with_seeds(tokens < 30 ? 4 : 1, [&](Random& random) {
        LinearProblem problem = exact_problem(tokens, format, random);
        SCOPED_TRACE(problem.shape);
        const Values output = solve(rig(), problem, random);
        problem.weights = stored(rig(), format, problem.weights, random);
        problem.shape.matrix.format = WeightFormat::f32;
        EXPECT_TRUE(within_any(output, reference(problem)));
      });
    }
  }
}

TEST_P(Kernels, QuantizedLinearRoundsEachBlockOfItsInputToNearest) {
  with_seeds(8, [&](Random& random) {
    LinearProblem problem =
        random_problem({.tokens = 3, .matrix = {20, 320, WeightFormat::q4}}, random);
    // Away from ties, which f32 and f64 may break differently.
    const Values nearest = plainly_rounded(problem.input, block_columns, 127, 127);
    for (size_t index = 0; index < nearest.cells.size(); ++index) {
      problem.input.cells[index] = std::lerp(problem.input.cells[index], nearest.cells[index], 0.1);
    }
    problem.input = rounded(unmixed(problem.input), DType::f32);
    const Values output = solve(rig(), problem, random);
    problem.weights = stored(rig(), WeightFormat::q4, problem.weights, random);
    problem.input = unmixed(nearest);
    problem.shape.matrix.format = WeightFormat::f32;
    EXPECT_TRUE(within_any(output, reference(problem)));
  });
}

TEST_P(Kernels, QuantizedLinearIsCloseToExactForRaggedRowsAndNorms) {
  with_seeds(24, [&](Random& random) {
    const WeightFormat format = random.pick(quantized_formats);
    const NormKind norm = random.pick({NormKind::none, NormKind::rms, NormKind::layer});
    LinearProblem problem = random_problem(
        {.tokens = 9, .matrix = {50, random.between(20, 600), format}, .norm = norm}, random);
    SCOPED_TRACE(problem.shape);
    const Values output = solve(rig(), problem, random);
    problem.shape.matrix.format = WeightFormat::f32;
    const Values exact = solve(rig(), problem, random);
    // The input is rounded too, to 8 bits, and independent errors add in squares.
    const double step = std::hypot(2.5 / (1 << code_bits(format)), 2.0 / (1 << 8));
    EXPECT_LT(squared_error(output, exact), step * step * squared_error(exact, Values(9, 50)));
  });
}

TEST_P(Kernels, QuantizedLinearHidesNoNaNInItsInput) {
  with_seed([&](Random& random) {
    LinearProblem problem = random_problem({.matrix = {1, 70, WeightFormat::q8}}, random);
    problem.input[0][41] = std::numeric_limits<double>::quiet_NaN();
    EXPECT_TRUE(std::isnan(solve(rig(), problem, random)[0][0]));
  });
}

// Other devices against the CPU, at sizes that a plain reference is slow for.
constexpr const char* is_the_standard = "the CPU is what the others are held to";

// A few roundings may fall the other way. That moves a row by less than q4's own error of 7%, and
// any misplaced level or scale moves it by more.
void expect_close_rows(const Values& actual, const Values& expected) {
  for (int64_t row = 0; row < expected.rows; ++row) {
    double error = 0;
    double size = 0;
    for (int64_t column = 0; column < expected.columns; ++column) {
      error = std::hypot(error, actual[row][column] - expected[row][column]);
      size = std::hypot(size, expected[row][column]);
    }
    ASSERT_LE(error, 0.01 * size) << "in row " << row;
  }
}

void check_linear(Rig& rig, int64_t tokens, const MatrixShape& matrix, Random& random) {
  LinearShape shape = random_linear_shape(tokens, 0, 0, matrix.format, random);
  shape.matrix = matrix;
  SCOPED_TRACE(shape);
  const LinearProblem problem = random_problem(shape, random);
  const Values output = solve(rig, problem, random);
  EXPECT_TRUE(same_bits(solve(rig, problem, random), output));
  Rig cpu(open_cpu_device({}));
  expect_close_rows(output, solve(cpu, problem, random));
}

TEST_P(Kernels, QuantizedLinearAgreesWithTheCpuOnLongRows) {
  if (rig().device().is_host()) GTEST_SKIP() << is_the_standard;
  for (const WeightFormat format : quantized_formats) {
    for (const int64_t tokens : {1, 9, 21}) {
      with_seeds(2, [&](Random& random) {
        const int64_t columns = random.between(4100, sized(15000, 4700));
        check_linear(rig(), tokens, {sized(35, 16), columns, format, random.coin()}, random);
      });
    }
  }
}

// Enough tiles to fill a GPU.
TEST_P(Kernels, QuantizedLinearAgreesWithTheCpuOnPrompts) {
  if (rig().device().is_host()) GTEST_SKIP() << is_the_standard;
  for (const WeightFormat format : quantized_formats) {
    for (const bool gated : {false, true}) {
      with_seed([&](Random& random) {
        const int64_t outputs = sized(gated ? 1024 : 2048, 128) + random.between(1, 90);
        const MatrixShape matrix{outputs, random.between(520, 760), format, gated};
        check_linear(rig(), sized(640, 64) + random.between(1, 20), matrix, random);
      });
    }
  }
}

TEST_P(Kernels, QuantizedEmbedAgreesWithTheCpu) {
  if (rig().device().is_host()) GTEST_SKIP() << is_the_standard;
  for (const WeightFormat format : quantized_formats) {
    for (const bool accumulate : {false, true}) {
      with_seed([&](Random& random) {
        const Values table = random.values(21, random.between(2100, 2400));
        // The table has neither the first two nor the last.
        const std::vector<int64_t> ids{0, 99, 100, 108, 117, 120, 121};
        const Values previous = random.values(std::ssize(ids), table.columns);
        const auto look_up = [&](Rig& on) {
          const Embed kernel{
              .table = on.matrix({table.rows, table.columns, format}, table, DType::f32, random),
              .first_id = 100,
              .ids = on.input(row_of(ids), DType::i32, Layout::dense),
              .accumulate = accumulate,
              .output = on.output(previous, previous.rows, table.columns, DType::f32, Layout::odd)};
          on.queue().run(kernel);
          return on.read(kernel.output);
        };
        Rig cpu(open_cpu_device({}));
        expect_close_rows(look_up(rig()), look_up(cpu));
      });
    }
  }
}

}  // namespace
}  // namespace shardlm::test
