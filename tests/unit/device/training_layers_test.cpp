// Norms, activations, rotation and the loss, with their gradients.
#include <cmath>
#include <vector>

#include "unit/device/suite.h"
#include "unit/device/training_reference.h"

namespace shardlm::test {
namespace {

struct NormProblem {
  DType narrow;
  DType input_dtype;
  NormValues norm;
  Values input;
  float weight_offset;

  Norm on(Rig& rig, Layout layout) const {
    Norm stored = rig.input(norm, layout, narrow);
    stored.weight_offset = weight_offset;
    return stored;
  }

  // The same norm, with no offset.
  NormValues plain() const {
    NormValues folded = norm;
    for (double& weight : folded.weight.cells) {
      weight += weight_offset;
    }
    return folded;
  }
};

NormProblem any_norm_problem(int64_t most_rows, int64_t most_width, Random& random) {
  const DType narrow = any_narrow(random);
  const DType input_dtype = random.pick({DType::f32, narrow});
  const auto width =
      random.pick({awkward_size(200, random), awkward_size(200, random), most_width});
  const int64_t groups = width < most_width ? random.pick({1, 1, 3}) : 1;
  const auto rows = random.pick({random.between(1, 5), random.between(1, most_rows)});
  Values input = random.values(rows, groups * width, random.pick({0.01, 1.0, 30.0}));
  return {narrow,
          input_dtype,
          {random.pick({NormKind::rms, NormKind::layer}), random.pick({1e-5F, 0.1F}),
           rounded(random.values(1, width), narrow),
           random.coin() ? rounded(random.values(1, width), narrow) : Values()},
          rounded(input, input_dtype),
          random.pick({0.0F, 1.0F})};
}

TEST_P(Kernels, NormalizeIsRight) {
  with_seeds_twice(40, [&](Random& random) {
    const NormProblem problem = any_norm_problem(sized(100, 12), sized(1152, 288), random);
    const auto& [narrow, dtype, norm, input, offset] = problem;
    Normalize kernel{rig().input(input, dtype, any_layout(random)),
                     problem.on(rig(), any_layout(random)),
                     rig().output(input.rows, input.columns, narrow, any_layout(random))};
    if (dtype == narrow && random.coin()) {
      kernel.input = rig().output(input, input.rows, input.columns, dtype, any_layout(random));
      kernel.output = kernel.input;
    }
    rig().queue().run(kernel);
    EXPECT_TRUE(within(rig().read(kernel.output),
                       rounded_to(narrow, normalized_groups(input, problem.plain()))));
  });
}

void check_norm_gradient(Rig& rig, const NormProblem& problem, Random& random) {
  const auto& [narrow, dtype, norm, input, offset] = problem;
  const int64_t width = norm.weight.columns;
  const Values gradient = rounded(random.values(input.rows, input.columns), narrow);
  const bool accumulate_input = random.coin();
  const bool accumulate_weights = random.coin();
  const Values previous =
      accumulate_input ? rounded(random.values(input.rows, input.columns), dtype) : Values();
  const Values previous_sums = accumulate_weights ? random.values(1, width) : Values();
  const auto sums_or_none = [&] {
    if (random.between(0, 3) == 0) return Tensor();
    return rig.output(previous_sums, 1, width, DType::f32, any_layout(random));
  };
  NormalizeGradient kernel{
      .input = rig.input(input, dtype, any_layout(random)),
      .norm = problem.on(rig, any_layout(random)),
      .output_gradient = rig.input(gradient, narrow, any_layout(random)),
      .input_gradient = rig.output(previous, input.rows, input.columns, dtype, any_layout(random)),
      .accumulate_input = accumulate_input,
      .weight_gradient = sums_or_none(),
      .bias_gradient = sums_or_none(),
      .accumulate_weights = accumulate_weights};
  if (!accumulate_input && dtype == narrow && random.coin()) {
    kernel.input_gradient = kernel.output_gradient;
  }
  rig.queue().run(kernel);

  const NormGradients expected = norm_gradients(input, problem.plain(), gradient);
  EXPECT_TRUE(
      within(rig.read(kernel.input_gradient), rounded_to(dtype, plus(expected.input, previous))));
  if (!kernel.weight_gradient.empty()) {
    EXPECT_TRUE(within(rig.read(kernel.weight_gradient), plus(expected.weight, previous_sums)));
  }
  if (!kernel.bias_gradient.empty()) {
    EXPECT_TRUE(within(rig.read(kernel.bias_gradient), plus(expected.bias, previous_sums)));
  }
}

TEST_P(Kernels, NormalizeGradientIsRight) {
  with_seeds_twice(48, [&](Random& random) {
    check_norm_gradient(rig(), any_norm_problem(sized(150, 40), sized(1152, 288), random), random);
  });
}

void check_activation(Rig& rig, Activation activation, int64_t rows, int64_t width,
                      Random& random) {
  const DType dtype = any_narrow(random);
  const bool gated = random.coin();
  const double size = random.pick({0.01, 1.0, 2.0, 4.0, 20.0, 500.0});
  Values input = rounded(random.values(rows, gated ? 2 * width : width, size), dtype);
  if (rows > 0) input[0][0] = 0;
  const Values gradient = rounded(random.values(rows, width), dtype);
  const Activate forward{rig.input(input, dtype, any_layout(random)), activation,
                         rig.output(rows, width, dtype, any_layout(random))};
  const ActivateGradient backward{forward.input, activation,
                                  rig.input(gradient, dtype, any_layout(random)),
                                  rig.output(rows, input.columns, dtype, any_layout(random))};
  rig.queue().run(forward);
  rig.queue().run(backward);
  EXPECT_TRUE(
      within(rig.read(forward.output), rounded_to(dtype, activated(input, activation, gated))));
  EXPECT_TRUE(within(rig.read(backward.input_gradient),
                     rounded_to(dtype, activation_gradient(input, activation, gradient))));
}

TEST_P(HostKernels, TheClampedActivationAndItsGradientAreRight) {
  with_seeds(24, [&](Random& random) {
    const int64_t rows = random.between(1, 6);
    check_activation(rig(), Activation::clamped_silu, rows, awkward_size(200, random), random);
  });
}

TEST_P(HostKernels, TheSigmoidsAndTheirGradientsAreRight) {
  with_seeds(24, [&](Random& random) {
    const Activation activation = random.pick({Activation::sigmoid, Activation::root_sigmoid});
    Values input =
        random.values(3, awkward_size(200, random), random.pick({1e-7, 1e-4, 1.0, 30.0}));
    input[0][0] = 0;
    const Values gradient = random.values(input.rows, input.columns);
    const auto like_input = [&] {
      return rig().output(input.rows, input.columns, DType::f32, any_layout(random));
    };
    const Activate forward{rig().input(input, DType::f32, any_layout(random)), activation,
                           like_input()};
    const ActivateGradient backward{forward.input, activation,
                                    rig().input(gradient, DType::f32, any_layout(random)),
                                    like_input()};
    rig().queue().run(forward);
    rig().queue().run(backward);
    const auto with_relative_error = [](Estimates estimates) {
      for (Estimate& each : estimates.cells) {
        each.error = f32_error * std::abs(each.value);
      }
      return estimates;
    };
    EXPECT_TRUE(within(rig().read(forward.output),
                       with_relative_error(activated(input, activation, /*gated=*/false))));
    EXPECT_TRUE(within(rig().read(backward.input_gradient),
                       with_relative_error(activation_gradient(input, activation, gradient))));
  });
}

TEST_P(Kernels, ActivateAndItsGradientAreRight) {
  for (const Activation activation : {Activation::none, Activation::relu, Activation::gelu,
                                      Activation::gelu_tanh, Activation::silu}) {
    SCOPED_TRACE(testing::Message() << "activation " << static_cast<int>(activation));
    with_seeds(24, [&](Random& random) {
      const int64_t rows = random.between(0, 6);
      check_activation(rig(), activation, rows, awkward_size(200, random), random);
    });
  }
  with_seeds_twice(4, [&](Random& random) {
    check_activation(rig(), Activation::silu, sized(24, 2), 1536, random);
  });
}

Estimates rotated(const Values& heads, int64_t head_dim, const Values& rotation, bool reverse) {
  const int64_t pairs = rotation.columns / 2;
  Estimates result(heads.rows, heads.columns);
  for (int64_t row = 0; row < heads.rows; ++row) {
    for (int64_t column = 0; column < heads.columns; ++column) {
      const int64_t index = column % head_dim;
      const double own = heads[row][column];
      result[row][column] = {own, 0};
      if (index >= 2 * pairs) continue;
      const double other = index < pairs ? -heads[row][column + pairs] : heads[row][column - pairs];
      const double sine = rotation[row][pairs + (index % pairs)] * (reverse ? -1 : 1);
      result[row][column] = {(own * rotation[row][index % pairs]) + (other * sine), f32_error / 10};
    }
  }
  return result;
}

TEST_P(Kernels, RotateTurnsEachHeadEitherWay) {
  with_seeds_twice(32, [&](Random& random) {
    const DType dtype = any_narrow(random);
    const auto head_dim = random.pick<int64_t>({2, 10, 64, 80, 128});
    const auto pairs = random.pick({head_dim / 2, random.between(1, head_dim / 2)});
    const int64_t tokens = random.between(0, sized(70, 8));
    const Values heads = rounded(random.values(tokens, random.between(1, 5) * head_dim), dtype);
    const Values rotation = random.values(tokens, 2 * pairs);
    const Rotate kernel{rig().output(heads, tokens, heads.columns, dtype, any_layout(random)),
                        head_dim, rig().input(rotation, DType::f32, any_layout(random)),
                        random.coin()};
    rig().queue().run(kernel);
    EXPECT_TRUE(within(rig().read(kernel.heads),
                       rounded_to(dtype, rotated(heads, head_dim, rotation, kernel.reverse))));
  });
}

CrossEntropy upload(Rig& rig, const Values& logits, const std::vector<int64_t>& targets,
                    Random& random) {
  return {.logits = rig.input(logits, DType::f32, any_layout(random)),
          .targets = rig.input(row_of(targets), DType::i32, any_layout(random)),
          .scale = random.pick({1.0F, 0.002F}),
          .losses = rig.output(1, logits.rows, DType::f32, any_layout(random))};
}

void check_cross_entropy(Rig& rig, int64_t rows, int64_t columns, Random& random) {
  Values logits(rows, columns);
  const double spread = random.pick({0.1, 4.0, 20.0, 100.0});
  const double center = random.pick({0.0, -150.0, 150.0});
  for (double& logit : logits.cells) {
    logit = static_cast<float>(center + random.real(-spread, spread));
  }
  std::vector<int64_t> targets(rows);
  for (int64_t row = 0; row < rows; ++row) {
    targets[row] = random.pick<int64_t>({0, columns - 1, random.between(0, columns - 1)});
    const int64_t banned = random.pick<int64_t>({0, random.between(0, columns - 1)});
    if (banned != targets[row]) logits[row][banned] = -infinity;
  }
  CrossEntropy kernel = upload(rig, logits, targets, random);
  const DType dtype = any_narrow(random);
  const bool has_gradient = random.between(0, 3) > 0;
  if (has_gradient) kernel.gradient = rig.output(rows, columns, dtype, any_layout(random));
  rig.queue().run(kernel);
  const Scored expected = cross_entropy(logits, targets, kernel.scale);
  EXPECT_TRUE(within(rig.read(kernel.losses), expected.losses));
  if (has_gradient) {
    EXPECT_TRUE(within(rig.read(kernel.gradient), rounded_to(dtype, expected.gradient)));
  }
}

TEST_P(Kernels, CrossEntropyIsRight) {
  with_seeds_twice(48, [&](Random& random) {
    const int64_t rows = random.between(0, sized(14, 3));
    check_cross_entropy(rig(), rows, awkward_size(1500, random), random);
  });
  with_seeds(6, [&](Random& random) {
    check_cross_entropy(rig(), 2, small_cases_only() ? 4099 : random.pick({49152, 50257}), random);
  });
}

TEST_P(Kernels, CrossEntropyIsNotFiniteForABrokenLogit) {
  with_seeds(24, [&](Random& random) {
    Values logits = random.values(2, awkward_size(1500, random));
    logits[0][random.between(0, logits.columns - 1)] = random.pick({infinity, std::nan("")});
    const CrossEntropy kernel = upload(rig(), logits, {0, 0}, random);
    rig().queue().run(kernel);
    const Values losses = rig().read(kernel.losses);
    EXPECT_FALSE(std::isfinite(losses[0][0]));
    EXPECT_TRUE(std::isfinite(losses[0][1]));
  });
}

}  // namespace
}  // namespace shardlm::test
