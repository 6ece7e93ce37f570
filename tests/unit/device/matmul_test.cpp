// Matmul against a plain sum.
#include <cmath>
#include <numeric>
#include <vector>

#include "unit/device/suite.h"
#include "unit/device/training_reference.h"

namespace shardlm::test {
namespace {

struct Size {
  int64_t rows, columns, depth;
};

// Which factors are transposed.
enum class Form { neither, right, both };
constexpr auto forms = {Form::neither, Form::right, Form::both};

Factor upload(Rig& rig, const Values& values, bool transposed, DType dtype, Layout layout) {
  if (!transposed) return {rig.input(values, dtype, layout), false};
  Values stored(values.columns, values.rows);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t column = 0; column < values.columns; ++column) {
      stored[column][row] = values[row][column];
    }
  }
  return {rig.input(stored, dtype, layout), true};
}

Estimates multiplied(const Values& left, const Values& right, double scale, const Values& bias) {
  // No term is larger than 1.
  const double error = f32_error * std::abs(scale) * static_cast<double>(left.columns);
  Estimates output(left.rows, right.rows);
  for (int64_t row = 0; row < output.rows; ++row) {
    for (int64_t column = 0; column < output.columns; ++column) {
      const double sum = std::transform_reduce(left[row], left[row + 1], right[column], 0.0);
      output[row][column] = plus({scale * sum, error}, bias.rows > 0 ? bias[0][column] : 0);
    }
  }
  return output;
}

void check(Rig& rig, Size size, Form form, DType narrow, bool aligned, Random& random) {
  const auto layout = [&] { return aligned ? Layout::dense : any_layout(random); };
  const DType dtype = random.pick({DType::f32, narrow});
  const Values left = rounded(random.values(size.rows, size.depth), narrow);
  const Values right = rounded(random.values(size.columns, size.depth), narrow);
  const Values bias = random.coin() ? rounded(random.values(1, size.columns), narrow) : Values();
  const Values addend =
      random.coin() ? rounded(random.values(size.rows, size.columns), dtype) : Values();
  const bool in_place = addend.rows > 0 && random.coin();
  SCOPED_TRACE(testing::Message() << size.rows << " x " << size.columns << " x " << size.depth
                                  << ", form " << static_cast<int>(form) << ", " << name_of(narrow)
                                  << " to " << name_of(dtype) << ", bias " << bias.rows
                                  << ", addend " << addend.rows << ", in place " << in_place);
  Matmul kernel{
      .left = upload(rig, left, form == Form::both, narrow, layout()),
      .right = upload(rig, right, form != Form::neither, narrow, layout()),
      .scale = random.pick({1.0F, 1.0F, -0.3F}),
      .bias = rig.input(bias, narrow, layout()),
      .output = rig.output(in_place ? addend : Values(), size.rows, size.columns, dtype, layout())};
  kernel.addend = in_place ? kernel.output : rig.input(addend, dtype, layout());
  rig.queue().run(kernel);
  const Estimates expected = plus(multiplied(left, right, kernel.scale, bias), addend);
  EXPECT_TRUE(within(rig.read(kernel.output), rounded_to(dtype, expected)));
}

void check_any(Rig& rig, Size size, Random& random) {
  const Form form = random.pick(forms);
  check(rig, size, form, any_narrow(random), false, random);
}

TEST_P(Kernels, MatmulIsRightForAwkwardSizes) {
  const int64_t most = sized(140, 40);
  with_seeds(160, [&](Random& random) {
    check_any(rig(),
              {awkward_size(most, random), awkward_size(most, random), awkward_size(most, random)},
              random);
  });
}

TEST_P(Kernels, MatmulIsRightForLongSidesOnAnyThreads) {
  with_seeds_twice(24, [&](Random& random) {
    std::vector<int64_t> sides{random.between(1, sized(20, 4)), random.between(1, sized(200, 20)),
                               random.between(sized(520, 130), sized(1700, 300))};
    const std::vector<int64_t> order = random.permutation(3);
    check_any(rig(), {sides[order[0]], sides[order[1]], sides[order[2]]}, random);
  });
}

TEST_P(Kernels, MatmulIsRightWhereTwoSidesAreLong) {
  if (small_cases_only()) return;
  for (const Size size :
       {Size{7, 901, 1061}, Size{601, 5, 1031}, Size{541, 333, 9}, Size{13, 130, 4099}}) {
    with_seeds_twice(3, [&](Random& random) { check_any(rig(), size, random); });
  }
}

TEST_P(Kernels, MatmulIsRightForLargeAlignedMatrices) {
  const Size size = small_cases_only() ? Size{32, 64, 32} : Size{192, 128, 1088};
  for (const Form form : forms) {
    for (const DType narrow : {DType::f32, DType::bf16}) {
      with_seed([&](Random& random) { check(rig(), size, form, narrow, true, random); });
    }
  }
}

TEST_P(Kernels, MatmulWithoutRowsOrColumnsWritesNothing) {
  with_seeds(8, [&](Random& random) {
    check_any(rig(), {0, 20, 8}, random);
    check_any(rig(), {20, 0, 8}, random);
  });
}

}  // namespace
}  // namespace shardlm::test
