// Multiply in each way of broadcasting and summing, and the soft cap.
#include <cmath>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

struct Operand {
  int64_t groups;
  int64_t width;
  Values values;

  int64_t place(int64_t group, int64_t column) const {
    return ((group % groups) * width) + (column % width);
  }
  double at(int64_t row, int64_t group, int64_t column) const {
    return values[row % values.rows][place(group, column)];
  }
};

TEST_P(HostKernels, MultiplyBroadcastsItsFactorsAndSumsForItsOutput) {
  with_seeds_twice(100, [&](Random& random) {
    const int64_t rows = random.pick<int64_t>({1, 3, 200});
    const int64_t groups = random.between(1, 4);
    const int64_t width = awkward_size(100, random);
    const auto operand = [&](int64_t own_rows, bool is_whole, DType dtype) {
      Operand made{
          is_whole || random.coin() ? groups : 1, is_whole || random.coin() ? width : 1, {}};
      made.values = rounded(random.values(own_rows, made.groups * made.width), dtype);
      return made;
    };
    const DType dtype = any_narrow(random);
    const bool has_right = random.between(0, 4) > 0;
    const Operand left = operand(rows, /*is_whole=*/true, DType::f32);
    const Operand right =
        has_right ? operand(random.coin() ? rows : 1, false, dtype) : Operand{1, 1, {1, 1, 1.0}};
    const Operand before = operand(rows, false, DType::f32);
    Multiply kernel{
        {rig().input(left.values, DType::f32, any_layout(random)), left.groups},
        {rig().input(has_right ? right.values : Values{}, dtype, any_layout(random)), right.groups},
        {rig().output(before.values, rows, before.values.columns, DType::f32, any_layout(random)),
         before.groups},
        0.75F,
        random.coin()};
    if (random.coin()) std::swap(kernel.left, kernel.right);
    rig().queue().run(kernel);

    Estimates expected(rows, before.values.columns);
    for (int64_t row = 0; row < rows; ++row) {
      const auto add = [&](int64_t place, double term) {
        expected[row][place].value += term;
        expected[row][place].error += f32_error * std::abs(term);
      };
      for (int64_t place = 0; place < expected.columns && kernel.accumulate; ++place) {
        add(place, before.values[row][place]);
      }
      for (int64_t index = 0; index < groups * width; ++index) {
        const int64_t group = index / width;
        add(before.place(group, index),
            kernel.scale * left.at(row, group, index) * right.at(row, group, index));
      }
    }
    EXPECT_TRUE(within(rig().read(kernel.output.tensor), expected));
  });
}

TEST_P(HostKernels, ASoftCapIsAScaledTanhAndPassesItsSlopeBack) {
  with_seeds_twice(12, [&](Random& random) {
    const int64_t columns = random.pick<int64_t>({1, 37, 20001});
    const Values values = random.values(2, columns, random.pick({0.01, 20.0, 1e4}));
    const Values gradient = random.values(2, columns);
    const SoftCap cap{rig().output(values, 2, columns, DType::f32, any_layout(random)), 30};
    const SoftCapGradient back{cap, rig().output(gradient, 2, columns, DType::f32, Layout::odd)};
    rig().queue().run(cap);
    rig().queue().run(back);

    Estimates capped(2, columns);
    Estimates passed(2, columns);
    for (size_t index = 0; index < values.cells.size(); ++index) {
      const double share = std::tanh(values.cells[index] / cap.cap);
      capped.cells[index] = {cap.cap * share, f32_error};
      passed.cells[index] = {gradient.cells[index] * (1 - (share * share)), f32_error};
    }
    EXPECT_TRUE(within(rig().read(cap.values), capped));
    EXPECT_TRUE(within(rig().read(back.gradient), passed));
  });
}

}  // namespace
}  // namespace shardlm::test
