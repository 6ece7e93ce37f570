// Embed and Linear on matrices in GGUF's quantized types.
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "device/cpu/cpu_device.h"
#include "unit/device/coded_matrices.h"
#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

Values solve_coded(Rig& rig, const LinearProblem& problem, const Matrix& weights) {
  const Linear kernel = upload(rig, problem, weights);
  rig.queue().run(kernel);
  return rig.read(kernel.output);
}

// With no options.
Values times(Rig& rig, const Matrix& weights, const Values& input) {
  return solve_coded(
      rig, {.shape = {.tokens = input.rows, .matrix = weights.shape}, .input = input}, weights);
}

void check_coded(Rig& rig, const LinearShape& shape, Random& random) {
  SCOPED_TRACE(shape);
  const CodedValues coded = random_coded(shape.matrix, random);
  LinearProblem problem = random_problem(shape, random);
  problem.weights = coded.values;
  EXPECT_TRUE(
      within_any(solve_coded(rig, problem, upload(rig, coded, random)), reference(problem)));
}

TEST_P(Kernels, ACodedEmbeddingHasTheFilesOwnValues) {
  for (const WeightFormat format : coded_formats()) {
    with_seeds(8, [&](Random& random) {
      const int64_t columns = any_coded_columns(format, sized(2304, 512), random);
      SCOPED_TRACE(testing::Message() << name_of(format) << ", columns " << columns);
      const CodedValues coded = random_coded({random.between(1, 35), columns, format}, random);
      // Some are outside the table, on each side.
      const std::vector<int64_t> ids = random.permutation(coded.shape.outputs + 4);
      const int64_t tokens = std::ssize(ids);
      const bool accumulates = random.coin();
      Values expected = accumulates ? random.values(tokens, columns) : Values(tokens, columns);
      const Embed kernel{.table = upload(rig(), coded, random),
                         .first_id = 2,
                         .ids = rig().input(row_of(ids), DType::i32, any_layout(random)),
                         .accumulate = accumulates,
                         .output = rig().output(accumulates ? expected : Values(), tokens, columns,
                                                DType::f32, any_layout(random))};
      rig().queue().run(kernel);
      for (int64_t index = 0; index < tokens * columns; ++index) {
        const int64_t row = ids[index / columns] - kernel.first_id;
        if (row < 0 || row >= coded.shape.outputs) continue;
        double& sum = expected.cells[index];
        sum = static_cast<float>(sum + coded.values[row][index % columns]);
      }
      EXPECT_TRUE(same_values(rig().read(kernel.output), expected));
    });
  }
}

TEST_P(Kernels, CodedLinearIsRightForFewTokensAndForMany) {
  for (const WeightFormat format : coded_formats()) {
    for (const Range tokens : {Range{1, 8}, Range{9, 20}, Range{49, 70}}) {
      with_seeds(4, [&](Random& random) {
        check_coded(rig(),
                    random_linear_shape(random.between(tokens.begin, tokens.end),
                                        awkward_size(sized(70, 20), random),
                                        any_coded_columns(format, sized(1280, 512), random), format,
                                        random),
                    random);
      });
    }
  }
}

TEST_P(Kernels, CodedLinearIsRightForLongRows) {
  for (const WeightFormat format : {WeightFormat::q4_k, WeightFormat::q6_k, WeightFormat::q8_0}) {
    with_seeds(4, [&](Random& random) {
      const int64_t columns = sized(14336, 4096) + any_coded_columns(format, 512, random);
      check_coded(rig(),
                  random_linear_shape(random.pick({1, 1, 3, 16, 35}), 9, columns, format, random),
                  random);
    });
  }
}

// A GPU widens such a matrix in several slabs.
TEST_P(Kernels, CodedAndF16LinearAreRightForManyRows) {
  const int64_t outputs = rig().device().is_host() ? 200 : sized(17000, 400);
  for (const bool is_plain : {false, true}) {
    with_seed([&](Random& random) {
      LinearShape shape{.tokens = 49, .matrix = {outputs, 32, WeightFormat::q4_0, !is_plain}};
      shape.accumulate = true;
      shape.bias = !is_plain;
      check_coded(rig(), shape, random);

      shape.tokens = 17;
      shape.matrix.format = WeightFormat::f16;
      shape.source_dtype = DType::f16;
      const LinearProblem problem = random_problem(shape, random);
      EXPECT_TRUE(within_any(solve(rig(), problem, random), reference(problem)));
    });
  }
}

TEST_P(Kernels, CodedLinearErrsNoMoreThanOnTheCpu) {
  for (const WeightFormat format : {WeightFormat::q8_0, WeightFormat::q4_1, WeightFormat::q4_k}) {
    for (const int64_t tokens : {8, 50}) {
      with_seed([&](Random& random) {
        const CodedValues coded = random_coded({32, 256, format}, random);
        // Bell-shaped, with none of the outliers that cost a CPU most.
        Values input(tokens, coded.shape.columns);
        for (double& value : input.cells) {
          value = static_cast<float>(random.real(-1, 1) + random.real(-1, 1) + random.real(-1, 1));
        }
        const auto squared_error_on = [&](Rig& device) {
          const Values sums = times(device, upload(device, coded, random), input);
          double total = 0;
          for (int64_t index = 0; index < std::ssize(sums.cells); ++index) {
            const double* row = input[index / sums.columns];
            const double exact = std::inner_product(row, row + input.columns,
                                                    coded.values[index % sums.columns], 0.0);
            total += std::pow(sums.cells[index] - exact, 2);
          }
          return total;
        };
        Rig cpu(open_cpu_device({.threads = 1}));
        EXPECT_LT(squared_error_on(rig()), 1.01 * squared_error_on(cpu))
            << name_of(format) << ", " << tokens;
      });
    }
  }
}

TEST_P(Kernels, ACodedProductsBitsDoNotDependOnTheOtherTokensOfAShortStep) {
  for (const WeightFormat format : {WeightFormat::q4_k, WeightFormat::q3_k, WeightFormat::q8_0}) {
    with_seed([&](Random& random) {
      const CodedValues coded = random_coded({19, sized(4096, 768), format}, random);
      const Matrix weights = upload(rig(), coded, random);
      Values input = random.values(16, coded.shape.columns);
      input[0][7] = infinity;
      const Values all = times(rig(), weights, input);
      EXPECT_FALSE(std::isfinite(all[0][0]));
      for (const Range tokens : {Range{15, 16}, Range{2, 5}, Range{6, 15}}) {
        EXPECT_TRUE(
            same_bits(times(rig(), weights, input.slice_rows(tokens)), all.slice_rows(tokens)))
            << name_of(format) << ", " << tokens.size();
      }
    });
  }
}

TEST_P(Kernels, AFailedReadOfCodedRowsReachesTheCaller) {
  const MatrixShape shape{16, 256, WeightFormat::q4_k};
  const Matrix target{shape, rig().allocate(shape.bytes(), MemoryUse::dense)};
  const auto read = [](Range /*rows*/, std::span<std::byte> /*words*/) {
    throw InputError("truncated");
  };
  EXPECT_THROW(rig().queue().upload_coded_rows(read, {0, 16}, target, 0), InputError);
}

}  // namespace
}  // namespace shardlm::test
