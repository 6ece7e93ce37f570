// The kernels of training that move and add up rows.
#include <vector>

#include "unit/device/suite.h"
#include "unit/device/training_reference.h"

namespace shardlm::test {
namespace {

struct RowsSize {
  int64_t rows, columns;
};

// Now and then empty, tall or long.
RowsSize any_size(int64_t longest, Random& random) {
  const RowsSize usual{random.between(1, 9), awkward_size(300, random)};
  return random.pick<RowsSize>({usual,
                                usual,
                                usual,
                                {0, usual.columns},
                                {random.between(1, longest / 100), usual.columns},
                                {random.between(1, 2), random.between(longest / 2, longest)}});
}

std::vector<int64_t> any_indices(int64_t count, int64_t limit, Random& random) {
  std::vector<int64_t> indices(count);
  std::ranges::generate(indices, [&] { return random.between(0, limit - 1); });
  return indices;
}

// One f32 addition has one right answer.
Values added(Values values, const Values& previous) {
  for (size_t index = 0; index < previous.cells.size(); ++index) {
    values.cells[index] = static_cast<float>(values.cells[index] + previous.cells[index]);
  }
  return values;
}

TEST_P(Kernels, ConvertRoundsToNearestOrAdds) {
  with_seeds_twice(48, [&](Random& random) {
    const auto [rows, columns] = any_size(sized(40000, 2000), random);
    const DType source = any_narrow(random);
    const bool accumulate = random.coin();
    const DType target = accumulate ? DType::f32 : any_narrow(random);
    const Values input = rounded(random.values(rows, columns), source);
    const Values previous = accumulate ? random.values(rows, columns) : Values();
    const Convert kernel{rig().input(input, source, any_layout(random)), accumulate,
                         rig().output(previous, rows, columns, target, any_layout(random))};
    rig().queue().run(kernel);
    EXPECT_TRUE(same_bits(rig().read(kernel.output), rounded(added(input, previous), target)));
  });
}

TEST_P(Kernels, ConvertScalesInPlaceOrBeforeItAdds) {
  with_seeds_twice(24, [&](Random& random) {
    const auto [rows, columns] = any_size(sized(40000, 2000), random);
    const bool accumulate = random.coin();
    const DType dtype = accumulate ? DType::f32 : any_narrow(random);
    // A power of two is exact, so that a device may fuse the product with the sum.
    const float scale = accumulate ? -0.25F : 33.941F;
    const Values input = rounded(random.values(rows, columns), dtype);
    const Values previous = accumulate ? random.values(rows, columns) : Values();
    const Tensor output =
        rig().output(accumulate ? previous : input, rows, columns, dtype, any_layout(random));
    const Tensor source = accumulate ? rig().input(input, dtype, any_layout(random)) : output;
    rig().queue().run(Convert{source, accumulate, output, scale});

    Values scaled = input;
    for (double& cell : scaled.cells) {
      cell = static_cast<float>(cell * scale);
    }
    EXPECT_TRUE(same_bits(rig().read(output), rounded(added(scaled, previous), dtype)));
  });
}

TEST_P(Kernels, ClearWritesZerosOfAnyType) {
  with_seeds_twice(24, [&](Random& random) {
    const auto [rows, columns] = any_size(sized(40000, 2000), random);
    const DType dtype = random.pick({DType::f32, DType::f16, DType::bf16, DType::i32});
    const Clear kernel{rig().output(rows, columns, dtype, any_layout(random))};
    rig().queue().run(kernel);
    EXPECT_TRUE(same_bits(rig().read(kernel.output), Values(rows, columns)));
  });
}

TEST_P(Kernels, GatherRowsCopiesOrAddsTheNamedRows) {
  with_seeds_twice(32, [&](Random& random) {
    const auto [rows, columns] = any_size(sized(10000, 1000), random);
    const DType dtype = any_narrow(random);
    const Values table = rounded(random.values(random.between(1, 12), columns), dtype);
    const std::vector<int64_t> indices = any_indices(rows, table.rows, random);
    const bool accumulate = random.coin();
    const Values previous = accumulate ? random.values(rows, columns) : Values();
    const GatherRows kernel{rig().input(table, dtype, any_layout(random)),
                            rig().input(row_of(indices), DType::i32, any_layout(random)),
                            accumulate,
                            rig().output(previous, rows, columns, DType::f32, any_layout(random))};
    rig().queue().run(kernel);
    Values expected(rows, columns);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(table[indices[row]], columns, expected[row]);
    }
    EXPECT_TRUE(same_bits(rig().read(kernel.output), added(expected, previous)));
  });
}

TEST_P(Kernels, ScatterRowsAddsRepeatedRowsInOrder) {
  with_seeds_twice(32, [&](Random& random) {
    const auto [rows, columns] = any_size(sized(10000, 1000), random);
    Values table = random.values(random.between(1, 12), columns);
    const DType dtype = any_narrow(random);
    const Values input = rounded(random.values(rows, columns), dtype);
    const std::vector<int64_t> indices = any_indices(rows, table.rows, random);
    const ScatterRows kernel{
        rig().input(input, dtype, any_layout(random)),
        rig().input(row_of(indices), DType::i32, any_layout(random)),
        rig().output(table, table.rows, columns, DType::f32, any_layout(random))};
    rig().queue().run(kernel);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = indices[row];
      table.paste(added(input.slice_rows({row, row + 1}), table.slice_rows({index, index + 1})),
                  index, 0);
    }
    EXPECT_TRUE(same_bits(rig().read(kernel.table), table));
  });
}

TEST_P(Kernels, ColumnSumsAreRight) {
  with_seeds_twice(32, [&](Random& random) {
    const RowsSize size = any_size(sized(40000, 2000), random);
    const DType dtype = any_narrow(random);
    const Values input = rounded(random.values(size.rows + 1, size.columns), dtype);
    const bool accumulate = random.coin();
    const Values previous = accumulate ? random.values(1, size.columns) : Values();
    const ColumnSums kernel{
        rig().input(input, dtype, any_layout(random)), accumulate,
        rig().output(previous, 1, size.columns, DType::f32, any_layout(random))};
    rig().queue().run(kernel);
    Estimates expected = plus(Estimates(1, size.columns), previous);
    for (int64_t row = 0; row < input.rows; ++row) {
      expected = plus(expected, input.slice_rows({row, row + 1}));
    }
    EXPECT_TRUE(within(rig().read(kernel.output), expected));
  });
}

}  // namespace
}  // namespace shardlm::test
