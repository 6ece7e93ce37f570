// Route against a plain choice.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "unit/device/experts.h"

namespace shardlm::test {
namespace {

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

void check(Rig& rig, const Route& route, const Values& scores, Layout layout) {
  const Choices choices = run_route(rig, route, scores, layout);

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
  EXPECT_TRUE(same_values(rig.read(choices.bounds), row_of(bounds)));
  EXPECT_TRUE(same_values(rig.read(choices.tokens), row_of(tokens)));
  EXPECT_TRUE(within(rig.read(choices.weights), weights));
}

TEST_P(Kernels, RouteListsTheBestExpertsWithTiesToTheLowest) {
  with_seeds_twice(60, [&](Random& random) {
    Values scores(random.pick<int64_t>({1, 5, sized(400, 140)}), awkward_size(130, random));
    std::ranges::generate(scores.cells, [&] { return static_cast<double>(random.between(-9, 9)); });
    const Route route = random_route(scores.columns, random);
    check(rig(), route, scores, any_layout(random));
  });
}

TEST_P(Kernels, RouteChoosesManyAmongManyExperts) {
  for (const int64_t tokens : {int64_t{1}, int64_t{20}, sized(2048, 30)}) {
    with_seed([&](Random& random) {
      const Route route{.shared = 1, .chosen = tokens == 1 ? 40 : 10, .normalizes = random.coin()};
      check(rig(), route, random.values(tokens, sized(513, 70), 4), Layout::dense);
    });
  }
}

TEST_P(Kernels, RouteSpoilsOnlyTheTokenWhoseScoreIsNotANumber) {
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

}  // namespace
}  // namespace shardlm::test
