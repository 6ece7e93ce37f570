// Linear against its reference.
#include <vector>

#include "base/error.h"
#include "unit/device/drivers.h"
#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

constexpr auto plain_formats = {WeightFormat::f32, WeightFormat::bf16};
constexpr auto activations = {Activation::none, Activation::relu, Activation::gelu,
                              Activation::gelu_tanh, Activation::silu};

void check(Rig& rig, const LinearShape& shape, Random& random) {
  SCOPED_TRACE(shape);
  const LinearProblem problem = random_problem(shape, random);
  const Linear kernel = upload(rig, problem, random);
  rig.queue().run(kernel);
  EXPECT_TRUE(within_any(rig.read(kernel.output), reference(problem)));
  EXPECT_TRUE(same_bits(rig.read(kernel.input), problem.input));
}

void check_awkward(Rig& rig, int64_t tokens, int64_t most, Random& random) {
  const int64_t outputs = awkward_size(most, random);
  const int64_t columns = awkward_size(most, random);
  check(rig, random_linear_shape(tokens, outputs, columns, random.pick(plain_formats), random),
        random);
}

TEST_P(HostKernels, LinearClampsAGateAndItsValues) {
  with_seeds(16, [&](Random& random) {
    check(rig(),
          {.tokens = random.between(1, 9),
           .matrix = {awkward_size(70, random), 40, random.pick(plain_formats), /*gated=*/true},
           .bias = true,
           .activation = Activation::clamped_silu,
           .gain = 8},
          random);
  });
}

// Every choice of the norm, the dtypes and accumulation that all devices take.
std::vector<LinearShape> input_and_output_options(WeightFormat format) {
  std::vector<LinearShape> inputs{{},
                                  {.norm = NormKind::rms},
                                  {.norm = NormKind::rms, .norm_bias = true},
                                  {.norm = NormKind::layer},
                                  {.norm = NormKind::layer, .norm_bias = true},
                                  {.input_dtype = DType::bf16}};
  std::vector<LinearShape> shapes;
  for (LinearShape shape : inputs) {
    shape.matrix.format = format;
    shapes.push_back(shape);
    shapes.emplace_back(shape).accumulate = true;
    shapes.emplace_back(shape).output_dtype = DType::bf16;
  }
  return shapes;
}

std::vector<LinearShape> all_options(WeightFormat format) {
  std::vector<LinearShape> shapes;
  for (LinearShape shape : input_and_output_options(format)) {
    for (const Activation activation : activations) {
      for (const int flags : {0, 1, 2, 3}) {
        shape.activation = activation;
        shape.bias = flags % 2 == 1;
        shape.matrix.gated = flags / 2 == 1;
        shapes.push_back(shape);
      }
    }
  }
  return shapes;
}

TEST_P(Kernels, LinearIsRightForOneToken) {
  with_seeds(48, [&](Random& random) { check_awkward(rig(), 1, sized(200, 70), random); });
}

TEST_P(Kernels, LinearIsRightForEachCountOfTokensUpToForty) {
  for (int64_t tokens = 2; tokens <= 40; tokens += tokens < 9 ? 1 : sized(1, 8)) {
    with_seeds(tokens <= 8 ? 6 : 2,
               [&](Random& random) { check_awkward(rig(), tokens, sized(140, 40), random); });
  }
}

TEST_P(Kernels, LinearIsRightForHundredsOfTokens) {
  with_seeds(8, [&](Random& random) {
    check_awkward(rig(), random.between(100, sized(530, 140)), sized(70, 17), random);
  });
}

TEST_P(Kernels, LinearIsRightForEveryCombinationOfOptions) {
  for (const WeightFormat format : plain_formats) {
    for (LinearShape shape : all_options(format)) {
      with_seed([&](Random& random) {
        if (small_cases_only() && random.between(0, 15) != 0) return;
        shape.tokens = random.pick({1, 3, 19});
        shape.matrix.outputs = random.pick({16, 19});
        shape.matrix.columns = random.pick({13, 32});
        shape.input_layout = any_layout(random);
        shape.output_layout = any_layout(random);
        check(rig(), shape, random);
      });
    }
  }
}

TEST_P(Kernels, LinearIsRightForLargeAlignedMatrices) {
  struct Size {
    int64_t tokens, outputs, columns;
  };
  const std::vector<Size> small{{1, 32, 512}, {4, 32, 256}, {32, 32, 64}};
  const std::vector<Size> large{
      {1, 512, 2048}, {4, 128, 1024}, {8, 32, 8192}, {24, 64, 1536}, {256, 64, 192}};
  for (const WeightFormat format : plain_formats) {
    for (const Size& size : small_cases_only() ? small : large) {
      with_seed([&](Random& random) {
        LinearShape shape =
            random_linear_shape(size.tokens, size.outputs, size.columns, format, random);
        // The same number of rows either way.
        if (shape.matrix.gated) shape.matrix.outputs /= 2;
        shape.input_layout = Layout::dense;
        shape.output_layout = Layout::dense;
        check(rig(), shape, random);
      });
    }
  }
}

TEST_P(Kernels, LinearIsRightForLongRaggedRows) {
  with_seeds(8, [&](Random& random) {
    const int64_t tokens = random.pick({1, 5, 13});
    const int64_t columns = random.between(500, sized(4200, 600));
    check(rig(), random_linear_shape(tokens, 17, columns, random.pick(plain_formats), random),
          random);
  });
}

TEST_P(Kernels, LinearIsRightForF16Weights) {
  with_seeds(32, [&](Random& random) {
    const int64_t tokens = random.pick({1, 3, 4, 7, 16, 19});
    const int64_t outputs = awkward_size(sized(140, 40), random);
    const int64_t columns = awkward_size(sized(2100, 300), random);
    LinearShape shape = random_linear_shape(tokens, outputs, columns, WeightFormat::f16, random);
    shape.source_dtype = random.pick({DType::f32, DType::f16});
    SCOPED_TRACE(shape);
    LinearProblem problem = random_problem(shape, random);
    problem.weights = rounded(problem.weights, DType::f16);
    EXPECT_TRUE(within_any(solve(rig(), problem, random), reference(problem)));
  });
}

TEST_P(Kernels, ActivationsAreRightWhereTheirExponentialsOverflow) {
  for (const Activation activation : activations) {
    with_seeds(4, [&](Random& random) {
      LinearShape shape =
          random_linear_shape(random.pick({1, 12}), 40, 8, random.pick(plain_formats), random);
      shape.activation = activation;
      shape.gain = random.pick({20.0, 500.0});
      check(rig(), shape, random);
    });
  }
}

TEST_P(Kernels, LinearWithoutOutputsOrTokensWritesNothing) {
  with_seeds(8, [&](Random& random) {
    const WeightFormat format = random.pick(plain_formats);
    check(rig(), random_linear_shape(random.pick({1, 20}), 0, 24, format, random), random);
    check(rig(), random_linear_shape(0, 20, 24, format, random), random);
  });
}

TEST_P(Kernels, LinearInAnyFormatWidensABf16InputAndRoundsToABf16Output) {
  with_seeds(60, [&](Random& random) {
    const int64_t tokens = random.pick({1, 9, 35});
    LinearShape shape = random_linear_shape(tokens, 19, 70, any_format(random), random);
    shape.input_dtype = shape.output_dtype = DType::bf16;
    SCOPED_TRACE(shape);
    LinearProblem problem = random_problem(shape, random);
    problem.previous = rounded(problem.previous, DType::bf16);
    if (!rig().device().is_host() && (shape.norm != NormKind::none || shape.accumulate)) {
      EXPECT_THROW(solve(rig(), problem, random), InputError);
      return;
    }
    const Values narrow = solve(rig(), problem, random);
    problem.shape.input_dtype = problem.shape.output_dtype = DType::f32;
    EXPECT_TRUE(same_bits(narrow, rounded(solve(rig(), problem, random), DType::bf16)));
  });
}

}  // namespace
}  // namespace shardlm::test
