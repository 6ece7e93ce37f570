// Gradients on the grid: right to rounding, and the same however their terms are grouped.
#include <cmath>
#include <numeric>
#include <vector>

#include "device/grid.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

std::vector<int32_t> bounds_of(const std::vector<Range>& pieces) {
  std::vector<int32_t> bounds{0};
  for (const Range piece : pieces) {
    bounds.push_back(static_cast<int32_t>(piece.end));
  }
  return bounds;
}

bool is_on_the_grid(const Values& sums) {
  return std::ranges::all_of(sums.cells, [](double sum) { return std::fmod(sum, grid_step) == 0; });
}

TEST_P(HostKernels, GridMatmulIsRightAndTheSameForAnyGroupsOfSegments) {
  with_seeds_twice(16, [&](Random& random) {
    const DType narrow = any_narrow(random);
    const int64_t depth = random.pick<int64_t>({1, 37, 1300});
    const int64_t most = depth > 100 ? 70 : 600;
    const double size = random.pick({1.0, 1e-4});
    const Values left = rounded(random.values(depth, awkward_size(most, random), size), narrow);
    const Values right = rounded(random.values(depth, awkward_size(140, random), size), narrow);
    const std::vector<int32_t> bounds =
        bounds_of(random.pieces(depth, random.pick<int64_t>({9, max_segment_rows})));
    const GridMatmul whole{
        rig().input(left, narrow, any_layout(random)),
        rig().input(right, narrow, any_layout(random)),
        bounds,
        random.pick({1.0F, 0.3F}),
        /*accumulate=*/false,
        rig().output(left.columns, right.columns, DType::f64, any_layout(random))};
    rig().queue().run(whole);
    const Values sums = rig().read(whole.output);
    EXPECT_TRUE(is_on_the_grid(sums));

    const double error = static_cast<double>(depth) * ((f32_error * size * size) + grid_step);
    Estimates expected(left.columns, right.columns, {0, error});
    for (int64_t term = 0; term < depth; ++term) {
      for (int64_t cell = 0; cell < std::ssize(expected.cells); ++cell) {
        expected.cells[cell].value +=
            whole.scale * left[term][cell / right.columns] * right[term][cell % right.columns];
      }
    }
    EXPECT_TRUE(within(sums, expected));

    const std::vector<Range> groups = random.pieces(std::ssize(bounds) - 1, 30);
    GridMatmul part = whole;
    for (const int64_t index : random.permutation(std::ssize(groups))) {
      part.bounds = std::span(bounds).subspan(groups[index].begin, groups[index].size() + 1);
      const Range rows{part.bounds.front(), part.bounds.back()};
      part.left = whole.left.slice_rows(rows);
      part.right = whole.right.slice_rows(rows);
      rig().queue().run(part);
      part.accumulate = true;
    }
    EXPECT_TRUE(same_bits(rig().read(whole.output), sums));
  });
}

TEST_P(HostKernels, SumsOfRowsOnTheGridAreTheSameInAnyOrder) {
  with_seeds_twice(12, [&](Random& random) {
    const DType narrow = any_narrow(random);
    const Values terms =
        rounded(random.values(random.between(1, 70), awkward_size(300, random), 1e-6), narrow);
    Values expected(1, terms.columns);
    for (int64_t cell = 0; cell < std::ssize(terms.cells); ++cell) {
      expected[0][cell % terms.columns] +=
          std::nearbyint(terms.cells[cell] / grid_step) * grid_step;
    }
    const Tensor input = rig().input(terms, narrow, any_layout(random));
    const Tensor sums = rig().output(1, terms.columns, DType::f64, any_layout(random));
    rig().queue().run(ColumnSums{input, /*accumulate=*/false, sums});
    EXPECT_TRUE(same_values(rig().read(sums), expected));

    rig().queue().run(Clear{sums});
    const Tensor first = rig().input(Values(1, 1), DType::i32, Layout::dense);
    for (const int64_t row : random.permutation(terms.rows)) {
      rig().queue().run(ScatterRows{input.slice_rows({row, row + 1}), first, sums});
    }
    EXPECT_TRUE(same_values(rig().read(sums), expected));
  });
}

TEST_P(HostKernels, AddSquaresIsTheSameHoweverItsBlocksAreCut) {
  with_seeds(8, [&](Random& random) {
    Values values = random.values(1, random.pick<int64_t>({1, 33, 70'001}));
    double expected = 0;
    for (int64_t index = 0; index < values.columns; ++index) {
      const double value = values[0][index] *= std::exp2(-(index / 100 % 30));
      expected += value * value;
    }
    const Tensor input = rig().input(values, DType::f64, any_layout(random));
    ExactSum whole;
    rig().queue().run(AddSquares{input, &whole});
    EXPECT_NEAR(whole.total(), expected, expected * f32_error);

    ExactSum parts;
    const auto pieces = random.pieces(divide_up(values.columns, square_block_elements), 300);
    for (const int64_t index : random.permutation(std::ssize(pieces))) {
      const Range piece = pieces[index].scaled(square_block_elements);
      rig().queue().run(AddSquares{
          input.slice_columns({piece.begin, std::min(piece.end, input.columns)}), &parts});
    }
    EXPECT_EQ(parts.total(), whole.total());
  });
}

}  // namespace
}  // namespace shardlm::test
