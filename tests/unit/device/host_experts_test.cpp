// The experts' products on a CPU, against Linear on one token at a time.
#include <vector>

#include "unit/device/experts.h"

namespace shardlm::test {
namespace {

Bank random_bank(Rig& rig, Random& random) {
  const auto tokens = random.pick<int64_t>({1, 2, 9, 30, 300});
  return Bank::at_random(rig, tokens, random.between(1, 6), random);
}

// All in one format, or with some changes of format from expert to expert.
std::vector<Matrix> random_matrices(Rig& rig, const Bank& bank, MatrixShape shape, Random& random) {
  const bool mixes = random.coin();
  std::vector<Matrix> made;
  for (int64_t expert = 1; expert < bank.choices.bounds.columns; ++expert) {
    if (made.empty() || (mixes && random.coin())) shape.format = any_format(random);
    made.push_back(
        rig.matrix(shape, random.values(shape.rows(), shape.columns, 0.1), DType::f32, random));
  }
  return made;
}

// For all the experts, or for none.
std::vector<Tensor> random_biases(Rig& rig, const Bank& bank, int64_t rows, Random& random) {
  std::vector<Tensor> made(random.coin() ? bank.choices.bounds.columns - 1 : 0);
  for (Tensor& bias : made) {
    bias = rig.input(random.values(1, rows), DType::f32, any_layout(random));
  }
  return made;
}

TEST_P(HostKernels, ExpertsUpGivesEachChoiceTheBitsOfLinear) {
  with_seeds_twice(48, [&](Random& random) {
    const Bank bank = random_bank(rig(), random);
    const MatrixShape shape{awkward_size(150, random), awkward_size(300, random), {}, true};
    const std::vector<Matrix> matrices = random_matrices(rig(), bank, shape, random);
    const Layout layout = any_layout(random);
    const DType output_dtype = any_narrow(random);
    const auto output = [&] {
      return rig().output(std::ssize(bank.list), shape.outputs, output_dtype, layout);
    };
    const std::vector<Tensor> biases = random_biases(rig(), bank, shape.rows(), random);
    const ExpertsUp kernel{
        .input = rig().input(random.values(bank.tokens, shape.columns), any_narrow(random), layout),
        .norm =
            rig().input(NormValues{NormKind::rms, 1e-5F, random.values(1, shape.columns)}, layout),
        .weights = matrices,
        .activation = random.pick({Activation::silu, Activation::clamped_silu}),
        .choices = bank.choices,
        .output = output(),
        .biases = biases};
    rig().queue().run(kernel);

    const Tensor expected = output();
    for (int64_t row = 0; row < expected.rows; ++row) {
      const Choice& choice = bank.list[row];
      rig().queue().run(Linear{.input = kernel.input.slice_rows({choice.token, choice.token + 1}),
                               .norm = kernel.norm,
                               .weights = matrices[choice.expert],
                               .bias = biases.empty() ? Tensor{} : biases[choice.expert],
                               .activation = kernel.activation,
                               .output = expected.slice_rows({row, row + 1})});
    }
    EXPECT_TRUE(same_bits(rig().read(kernel.output), rig().read(expected)));
  });
}

TEST_P(HostKernels, ExpertsDownAddsTheBitsOfLinearInTheOrderOfTheExperts) {
  with_seeds_twice(48, [&](Random& random) {
    const Bank bank = random_bank(rig(), random);
    const MatrixShape shape{random.pick<int64_t>({5, 70, 530}), awkward_size(70, random)};
    const std::vector<Matrix> matrices = random_matrices(rig(), bank, shape, random);
    const Layout layout = any_layout(random);
    const int64_t rows = std::ssize(bank.list);
    const DType output_dtype = any_narrow(random);
    Values expected = rounded(random.values(bank.tokens, shape.outputs), output_dtype);
    const std::vector<Tensor> biases = random_biases(rig(), bank, shape.rows(), random);
    const ExpertsDown kernel{
        .input = rig().input(random.values(rows, shape.columns), any_narrow(random), layout),
        .weights = matrices,
        .choices = bank.choices,
        .output = rig().output(expected, bank.tokens, shape.outputs, output_dtype, layout),
        .biases = biases};
    rig().queue().run(kernel);

    const Tensor alone = rig().output(1, shape.outputs, DType::f32, Layout::dense);
    for (int64_t row = 0; row < rows; ++row) {
      const auto& [expert, token, weight] = bank.list[row];
      rig().queue().run(Linear{.input = kernel.input.slice_rows({row, row + 1}),
                               .weights = matrices[expert],
                               .bias = biases.empty() ? Tensor{} : biases[expert],
                               .output = alone});
      const Values products = rig().read(alone);
      for (int64_t column = 0; column < shape.outputs; ++column) {
        const auto term = static_cast<float>(weight * products[0][column]);
        expected[token][column] = static_cast<float>(expected[token][column]) + term;
      }
      expected.paste(rounded(expected.slice_rows({token, token + 1}), output_dtype), token, 0);
    }
    EXPECT_TRUE(same_bits(rig().read(kernel.output), expected));
  });
}

}  // namespace
}  // namespace shardlm::test
