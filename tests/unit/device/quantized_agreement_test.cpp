// Quantized matrices on other devices against the CPU, at sizes that a plain reference is slow for.
#include <cmath>
#include <vector>

#include "device/cpu/cpu_device.h"
#include "unit/device/drivers.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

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
