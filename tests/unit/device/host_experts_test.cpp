// Route against a plain choice, and the experts' products against Linear on one token at a time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

struct Choice {
  int64_t expert;
  int64_t token;
  double weight;
};

std::vector<Choice> plain_choices(const Values& scores, const Route& route) {
  const int64_t routed = scores.columns - route.shared;
  std::vector<Choice> choices;
  for (int64_t token = 0; token < scores.rows; ++token) {
    const double* row = scores[token];
    std::vector<int64_t> order(routed);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](int64_t expert) { return row[expert]; });
    double sum = 0;
    for (int64_t place = 0; place < (route.normalizes ? route.chosen : routed); ++place) {
      sum += std::exp(row[order[place]]);
    }
    for (int64_t place = 0; place < route.chosen; ++place) {
      choices.push_back({order[place], token, std::exp(row[order[place]]) / sum});
    }
    for (int64_t expert = routed; expert < scores.columns; ++expert) {
      choices.push_back({expert, token, 1 / (1 + std::exp(-row[expert]))});
    }
  }
  std::ranges::stable_sort(choices, {}, &Choice::expert);
  return choices;
}

Route random_route(int64_t experts, Random& random) {
  const int64_t shared = random.between(0, std::min<int64_t>(1, experts - 1));
  return {.shared = shared,
          .chosen = random.between(1, std::min<int64_t>(4, experts - shared)),
          .normalizes = random.coin()};
}

Choices run_route(Rig& rig, Route route, const Values& scores, Layout layout) {
  const int64_t count = scores.rows * (route.chosen + route.shared);
  route.scores = rig.input(scores, DType::f32, layout);
  route.choices = {rig.output(1, scores.columns + 1, DType::i32, layout),
                   rig.output(1, count, DType::i32, layout),
                   rig.output(1, count, DType::f32, layout)};
  rig.queue().run(route);
  return route.choices;
}

TEST_P(HostKernels, RouteListsTheBestExpertsWithTiesToTheLowest) {
  with_seeds_twice(60, [&](Random& random) {
    Values scores(random.pick<int64_t>({1, 5, 400}), awkward_size(130, random));
    std::ranges::generate(scores.cells, [&] { return static_cast<double>(random.between(-9, 9)); });
    const Route route = random_route(scores.columns, random);
    const Choices choices = run_route(rig(), route, scores, any_layout(random));

    std::vector<int64_t> bounds(scores.columns + 1);
    std::vector<int64_t> tokens;
    Estimates weights(1, 0);
    for (const auto& [expert, token, weight] : plain_choices(scores, route)) {
      ++bounds[expert + 1];
      tokens.push_back(token);
      weights.cells.push_back({weight, weight * f32_error});
      ++weights.columns;
    }
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    EXPECT_TRUE(same_values(rig().read(choices.bounds), row_of(bounds)));
    EXPECT_TRUE(same_values(rig().read(choices.tokens), row_of(tokens)));
    EXPECT_TRUE(within(rig().read(choices.weights), weights));
  });
}

TEST_P(HostKernels, RouteSpoilsOnlyTheTokenWhoseScoreIsNotANumber) {
  with_seeds(20, [&](Random& random) {
    Values scores = random.values(3, 9);
    scores[1][random.between(0, 8)] = std::numeric_limits<double>::quiet_NaN();
    const Choices choices =
        run_route(rig(), {.chosen = 2, .normalizes = random.coin()}, scores, Layout::dense);
    const Values tokens = rig().read(choices.tokens);
    const Values weights = rig().read(choices.weights);
    EXPECT_EQ(std::ranges::count(tokens.cells, 1), 2);
    for (int64_t choice = 0; choice < 6; ++choice) {
      EXPECT_EQ(std::isnan(weights[0][choice]), tokens[0][choice] == 1);
    }
  });
}

// Some consecutive experts of a mixture, and the choices that fell on them.
struct Bank {
  Bank(Rig& rig, Random& random) : tokens(random.pick<int64_t>({1, 2, 9, 30, 300})) {
    const int64_t experts = random.between(1, 6);
    const Choices all = run_route(rig, random_route(experts, random),
                                  random.values(tokens, experts), Layout::dense);
    const Range own{random.between(0, experts - 1), experts};
    choices = all.of(own);
    const Values bounds = rig.read(all.bounds);
    const Values chosen = rig.read(all.tokens);
    const Values weights = rig.read(all.weights);
    for (int64_t expert = own.begin; expert < own.end; ++expert) {
      for (auto at = static_cast<int64_t>(bounds[0][expert]);
           at < static_cast<int64_t>(bounds[0][expert + 1]); ++at) {
        list.push_back({expert - own.begin, static_cast<int64_t>(chosen[0][at]), weights[0][at]});
      }
    }
  }

  // All in one format, or with some changes of format from expert to expert.
  std::vector<Matrix> matrices(Rig& rig, MatrixShape shape, Random& random) const {
    const bool mixes = random.coin();
    std::vector<Matrix> made;
    for (int64_t expert = 1; expert < choices.bounds.columns; ++expert) {
      if (made.empty() || (mixes && random.coin())) shape.format = any_format(random);
      made.push_back(
          rig.matrix(shape, random.values(shape.rows(), shape.columns, 0.1), DType::f32, random));
    }
    return made;
  }

  // For all the experts, or for none.
  std::vector<Tensor> biases(Rig& rig, int64_t rows, Random& random) const {
    std::vector<Tensor> made(random.coin() ? choices.bounds.columns - 1 : 0);
    for (Tensor& bias : made) {
      bias = rig.input(random.values(1, rows), DType::f32, any_layout(random));
    }
    return made;
  }

  int64_t tokens;
  Choices choices;
  std::vector<Choice> list;
};

TEST_P(HostKernels, ExpertsUpGivesEachChoiceTheBitsOfLinear) {
  with_seeds_twice(48, [&](Random& random) {
    const Bank bank(rig(), random);
    const MatrixShape shape{awkward_size(150, random), awkward_size(300, random), {}, true};
    const std::vector<Matrix> matrices = bank.matrices(rig(), shape, random);
    const Layout layout = any_layout(random);
    const DType output_dtype = any_narrow(random);
    const auto output = [&] {
      return rig().output(std::ssize(bank.list), shape.outputs, output_dtype, layout);
    };
    const std::vector<Tensor> biases = bank.biases(rig(), shape.rows(), random);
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
    const Bank bank(rig(), random);
    const MatrixShape shape{random.pick<int64_t>({5, 70, 530}), awkward_size(70, random)};
    const std::vector<Matrix> matrices = bank.matrices(rig(), shape, random);
    const Layout layout = any_layout(random);
    const int64_t rows = std::ssize(bank.list);
    const DType output_dtype = any_narrow(random);
    Values expected = rounded(random.values(bank.tokens, shape.outputs), output_dtype);
    const std::vector<Tensor> biases = bank.biases(rig(), shape.rows(), random);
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
