// The references' gradients against finite differences of their own outputs.
#include <gtest/gtest.h>

#include <functional>

#include "unit/device/training_reference.h"

namespace shardlm::test {
namespace {

// `output` reads `input`, which is put back as it was.
void expect_gradient(const Estimates& gradient, Values& input, const Values& output_gradient,
                     const std::function<Estimates()>& output) {
  constexpr double step = 1e-6;
  ASSERT_EQ(gradient.cells.size(), input.cells.size());
  for (size_t index = 0; index < input.cells.size(); ++index) {
    const double original = input.cells[index];
    double slope = 0;
    for (const double side : {-1.0, 1.0}) {
      input.cells[index] = original + (side * step);
      const Estimates moved = output();
      for (size_t cell = 0; cell < moved.cells.size(); ++cell) {
        slope += side * moved.cells[cell].value * output_gradient.cells[cell] / (2 * step);
      }
    }
    input.cells[index] = original;
    ASSERT_NEAR(gradient.cells[index].value, slope, 1e-7) << "element " << index;
  }
}

TEST(TrainingReference, NormGradientsMatchFiniteDifferences) {
  Random random(1);
  for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
    NormValues norm{kind, 0.1F, random.values(1, 5), random.values(1, 5)};
    Values input = random.values(3, 10);
    const Values output_gradient = random.values(3, 10);
    const NormGradients gradients = norm_gradients(input, norm, output_gradient);
    const auto output = [&] { return normalized_groups(input, norm); };
    expect_gradient(gradients.input, input, output_gradient, output);
    expect_gradient(gradients.weight, norm.weight, output_gradient, output);
    expect_gradient(gradients.bias, norm.bias, output_gradient, output);
  }
}

TEST(TrainingReference, ActivationGradientsMatchFiniteDifferences) {
  Random random(2);
  for (const Activation activation : {Activation::none, Activation::relu, Activation::gelu,
                                      Activation::gelu_tanh, Activation::silu}) {
    for (const bool gated : {false, true}) {
      Values input = random.values(2, 8, gated ? 1 : 3);
      const Values output_gradient = random.values(2, gated ? 4 : 8);
      expect_gradient(activation_gradient(input, activation, output_gradient), input,
                      output_gradient, [&] { return activated(input, activation, gated); });
    }
  }
}

TEST(TrainingReference, AttentionGradientsMatchFiniteDifferences) {
  Random random(3);
  for (const int64_t window : {0, 3}) {
    SelfAttentionProblem problem{.head_dim = 3,
                                 .scale = 0.7F,
                                 .window = window,
                                 .bounds = {0, 5, 7},
                                 .queries = random.values(7, 12),
                                 .keys = random.values(7, 6),
                                 .values = random.values(7, 6)};
    const auto output = [&] { return attended(problem).output; };
    Values stored(7, 12);
    std::ranges::transform(output().cells, stored.cells.begin(), &Estimate::value);
    const Values output_gradient = random.values(7, 12);
    const AttentionGradients gradients = attention_gradients(problem, stored, output_gradient);
    expect_gradient(gradients.queries, problem.queries, output_gradient, output);
    expect_gradient(gradients.keys, problem.keys, output_gradient, output);
    expect_gradient(gradients.values, problem.values, output_gradient, output);
  }
}

TEST(TrainingReference, CrossEntropyGradientMatchesFiniteDifferences) {
  Random random(4);
  Values logits = random.values(3, 6, 2);
  const auto scored = [&] { return cross_entropy(logits, {5, 0, 2}, 0.25); };
  expect_gradient(scored().gradient, logits, Values(1, 3, 0.25), [&] { return scored().losses; });
}

}  // namespace
}  // namespace shardlm::test
