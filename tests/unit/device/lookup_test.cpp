// The kernels that fill one row for each index or position: Embed, SelectRows and RopeAngles.
#include <cmath>
#include <limits>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

std::vector<int64_t> integers(int64_t count, int64_t low, int64_t high, Random& random) {
  std::vector<int64_t> result(count);
  for (int64_t& integer : result) {
    integer = random.between(low, high);
  }
  return result;
}

// Adds the rows that the table has, in f32.
Values add_rows(Values sums, const Values& table, const std::vector<int64_t>& ids,
                int64_t first_id) {
  for (int64_t token = 0; token < sums.rows; ++token) {
    const int64_t row = ids[token] - first_id;
    if (row < 0 || row >= table.rows) continue;
    for (int64_t column = 0; column < sums.columns; ++column) {
      sums[token][column] = static_cast<float>(sums[token][column] + table[row][column]);
    }
  }
  return sums;
}

void check_embed(Rig& rig, const MatrixShape& shape, DType source, const std::vector<int64_t>& ids,
                 Embed kernel, Random& random) {
  const int64_t tokens = std::ssize(ids);
  SCOPED_TRACE(testing::Message() << tokens << " tokens, table " << shape.outputs << " x "
                                  << shape.columns << " of " << name_of(shape.format) << " from "
                                  << name_of(source) << ", accumulate " << kernel.accumulate);
  // The smaller size is subnormal in f16.
  const double size = random.pick({3.0, 3.0, 1e-5});
  const Values table = rounded(random.values(shape.outputs, shape.columns, size), source);
  kernel.table = rig.matrix(shape, table, source, random);
  kernel.ids = rig.input(row_of(ids), DType::i32, any_layout(random));
  kernel.output = rig.output(tokens, shape.columns, DType::f32, any_layout(random));
  Values previous(tokens, shape.columns);
  if (kernel.accumulate) {
    previous = random.values(tokens, shape.columns, size);
    rig.write(kernel.output, previous);
  }
  rig.queue().run(kernel);
  const Values stored = rounded(table, activation_dtype(shape.format));
  EXPECT_TRUE(
      same_values(rig.read(kernel.output), add_rows(previous, stored, ids, kernel.first_id)));
}

TEST_P(Kernels, UploadRowsConvertsEachDtypeToEachFormat) {
  use_threads(2);
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::bf16}) {
    for (const DType source : {DType::f32, DType::f16, DType::bf16}) {
      with_seeds(4, [&](Random& random) {
        const MatrixShape shape{random.between(1, 100), random.between(1, 140), format};
        check_embed(rig(), shape, source, random.permutation(shape.outputs), {}, random);
      });
    }
  }
}

TEST_P(Kernels, EmbedTakesZerosForIdsOutsideTheTable) {
  use_threads(3);
  with_seeds(24, [&](Random& random) {
    const MatrixShape shape{random.pick({0, 1, 16, 37}), random.pick({1, 7, 64, 65, 300}),
                            random.pick({WeightFormat::f32, WeightFormat::bf16})};
    const int64_t first = random.pick({0, 5, 100000});
    const int64_t end = first + shape.outputs;
    std::vector<int64_t> ids = integers(random.between(0, 40), first - 3, end + 3, random);
    ids.insert(ids.end(), {0, first - 1, first, end - 1, end, std::numeric_limits<int32_t>::max()});
    check_embed(rig(), shape, DType::f32, ids, {.first_id = first, .accumulate = random.coin()},
                random);
  });
}

TEST_P(Kernels, EmbedWithoutTokensWritesNothing) {
  with_seed([&](Random& random) { check_embed(rig(), {5, 9}, DType::f32, {}, {}, random); });
}

TEST_P(Kernels, SelectRowsCopiesRowsInAnyOrderAndRepeatedly) {
  use_threads(3);
  for (const int64_t count : {0, 1, 2, 9, 70}) {
    with_seeds(4, [&](Random& random) {
      const int64_t columns = random.pick({1, 7, 64, 65, 600});
      const DType dtype = any_narrow(random);
      const Values input = rounded(random.values(random.between(1, 30), columns), dtype);
      const std::vector<int64_t> indices = integers(count, 0, input.rows - 1, random);
      const SelectRows kernel{.input = rig().input(input, dtype, any_layout(random)),
                              .indices = rig().input(row_of(indices), DType::i32, Layout::odd),
                              .output = rig().output(count, columns, dtype, any_layout(random))};
      rig().queue().run(kernel);
      EXPECT_TRUE(same_bits(rig().read(kernel.output),
                            add_rows(Values(count, columns), input, indices, 0)));
    });
  }
}

Estimates rope_angles(const std::vector<int64_t>& positions, const Values& frequencies,
                      double scale) {
  const int64_t pairs = frequencies.columns;
  // No sum here: a few roundings of values up to 1.
  const double error = scale * f32_error / 10;
  Estimates output(std::ssize(positions), 2 * pairs);
  for (int64_t token = 0; token < output.rows; ++token) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle =
          static_cast<float>(positions[token]) * static_cast<float>(frequencies[0][pair]);
      output[token][pair] = {scale * std::cos(angle), error};
      output[token][pairs + pair] = {scale * std::sin(angle), error};
    }
  }
  return output;
}

TEST_P(Kernels, RopeAnglesStayAccurateAtFarPositions) {
  use_threads(3);
  for (const int64_t pairs : {0, 1, 3, 16, 40, 64, 128}) {
    with_seeds(2, [&](Random& random) {
      std::vector<int64_t> positions = integers(random.between(0, 60), 0, 131072, random);
      positions.insert(positions.end(), {0, 1, 131071, 131072});
      const double base = random.pick({1e4, 1e6});
      Values frequencies(1, pairs);
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const double exponent = -static_cast<double>(pair) / static_cast<double>(pairs);
        frequencies[0][pair] = static_cast<float>(std::pow(base, exponent));
      }
      const RopeAngles kernel{
          .positions = rig().input(row_of(positions), DType::i32, any_layout(random)),
          .frequencies = rig().input(frequencies, DType::f32, any_layout(random)),
          .scale = random.pick({1.0F, 1.35F}),
          .output = rig().output(std::ssize(positions), 2 * pairs, DType::f32, any_layout(random))};
      rig().queue().run(kernel);
      EXPECT_TRUE(
          within(rig().read(kernel.output), rope_angles(positions, frequencies, kernel.scale)));
    });
  }
}

}  // namespace
}  // namespace shardlm::test
