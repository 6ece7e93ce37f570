// What training adds to a mixture of experts, against plain double precision.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "unit/device/experts.h"
#include "unit/device/reference.h"

namespace shardlm::test {
namespace {

// One token's part of the loss that RouteGradient describes, with its choices held fixed.
struct TokenLoss {
  const Route& route;
  const Values& costs;
  // By expert. Those that were not chosen have none.
  std::vector<std::optional<double>> weight_gradients;

  double cost(const std::vector<double>& scores) const {
    double sum = 0;
    double weighted = 0;
    for (int64_t expert = 0; expert < costs.columns; ++expert) {
      sum += std::exp(scores[expert]);
      weighted += std::exp(scores[expert]) * costs[0][expert];
    }
    return costs.rows == 0 ? 0 : weighted / sum;
  }

  double operator()(const std::vector<double>& scores) const {
    double sum = 0;
    double routed = 0;
    double shared = 0;
    for (int64_t expert = 0; expert < std::ssize(scores); ++expert) {
      const std::optional<double> gradient = weight_gradients[expert];
      if (expert >= std::ssize(scores) - route.shared) {
        shared += gradient.value_or(0) / (1 + std::exp(-scores[expert]));
      } else if (gradient || !route.normalizes) {
        sum += std::exp(scores[expert]);
        routed += gradient.value_or(0) * std::exp(scores[expert]);
      }
    }
    return (routed / sum) + shared + cost(scores);
  }

  double slope(std::vector<double> scores, int64_t expert) const {
    constexpr double step = 1e-5;
    scores[expert] += step;
    const double above = (*this)(scores);
    scores[expert] -= 2 * step;
    return (above - (*this)(scores)) / (2 * step);
  }
};

TEST_P(Kernels, RouteGradientHasTheSlopesOfTheWeightsAndTheCosts) {
  with_seeds_twice(24, [&](Random& random) {
    const Values scores = random.values(random.between(1, 9), awkward_size(70, random), 2);
    Route route = random_route(scores.columns, random);
    const Bank bank(rig(), route, scores, {0, scores.columns});
    route.scores = rig().input(scores, DType::f32, any_layout(random));
    route.choices = bank.choices;
    const Values gradients = random.values(1, std::ssize(bank.list));
    const Values costs = random.coin() ? random.values(1, scores.columns - route.shared) : Values{};
    const Values earlier = random.values(1, scores.rows);
    const RouteGradient kernel{
        route, rig().input(gradients, DType::f32, any_layout(random)),
        rig().input(costs, DType::f32, any_layout(random)),
        rig().output(earlier, 1, scores.rows, DType::f32, any_layout(random)),
        rig().output(scores.rows, scores.columns, DType::f32, any_layout(random))};
    rig().queue().run(kernel);

    Estimates slopes(scores.rows, scores.columns);
    Estimates token_costs(1, scores.rows);
    for (int64_t token = 0; token < scores.rows; ++token) {
      TokenLoss loss{route, costs, std::vector<std::optional<double>>(scores.columns)};
      for (int64_t choice = 0; choice < gradients.columns; ++choice) {
        const Choice& made = bank.list[choice];
        if (made.token == token) loss.weight_gradients[made.expert] = gradients[0][choice];
      }
      const std::vector<double> own(scores[token], scores[token] + scores.columns);
      token_costs[0][token] = {earlier[0][token] + loss.cost(own), f32_error};
      for (int64_t expert = 0; expert < scores.columns; ++expert) {
        slopes[token][expert] = {loss.slope(own, expert), f32_error};
      }
    }
    EXPECT_TRUE(within(rig().read(kernel.score_gradient), slopes));
    EXPECT_TRUE(within(rig().read(kernel.token_costs), token_costs));
  });
}

TEST_P(Kernels, WeighRowsAndItsGradientAreRight) {
  with_seeds_twice(12, [&](Random& random) {
    const DType dtype = any_narrow(random);
    const int64_t rows = random.between(1, 9);
    const int64_t columns = awkward_size(1100, random);
    const Values input = rounded(random.values(rows, columns), dtype);
    const Values gradient = rounded(random.values(rows, columns), dtype);
    const Values weights = random.values(1, rows);
    const WeighRows forward{rig().input(input, dtype, any_layout(random)),
                            rig().input(weights, DType::f32, any_layout(random)),
                            rig().output(rows, columns, dtype, any_layout(random))};
    const WeighRowsGradient back{forward.input, forward.weights,
                                 rig().output(gradient, rows, columns, dtype, any_layout(random)),
                                 rig().output(1, rows, DType::f32, any_layout(random))};
    rig().queue().run(forward);
    rig().queue().run(back);

    const auto weighed = [&](const Values& values) {
      Estimates products(rows, columns);
      for (int64_t cell = 0; cell < rows * columns; ++cell) {
        products.cells[cell] = {values.cells[cell] * weights[0][cell / columns], f32_error};
      }
      return rounded_to(dtype, products);
    };
    Estimates sums(1, rows, {0, f32_error * static_cast<double>(columns)});
    for (int64_t cell = 0; cell < rows * columns; ++cell) {
      sums[0][cell / columns].value += input.cells[cell] * gradient.cells[cell];
    }
    EXPECT_TRUE(within(rig().read(forward.output), weighed(input)));
    EXPECT_TRUE(within(rig().read(back.gradient), weighed(gradient)));
    EXPECT_TRUE(within(rig().read(back.weight_gradient), sums));
  });
}

}  // namespace
}  // namespace shardlm::test
