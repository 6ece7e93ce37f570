// Random routes and banks of experts, for the tests of their kernels.
#pragma once

#include <algorithm>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {

struct Choice {
  int64_t expert;
  int64_t token;
  double weight;
};

inline Route random_route(int64_t experts, Random& random) {
  const int64_t shared = random.between(0, std::min<int64_t>(1, experts - 1));
  return {.shared = shared,
          .chosen = random.between(1, std::min<int64_t>(4, experts - shared)),
          .normalizes = random.coin()};
}

inline Choices run_route(Rig& rig, Route route, const Values& scores, Layout layout) {
  const int64_t count = scores.rows * (route.chosen + route.shared);
  route.scores = rig.input(scores, DType::f32, layout);
  route.choices = {rig.output(1, scores.columns + 1, DType::i32, layout),
                   rig.output(1, count, DType::i32, layout),
                   rig.output(1, count, DType::f32, layout)};
  rig.queue().run(route);
  return route.choices;
}

// Some consecutive experts of a mixture, and the choices that fell on them.
struct Bank {
  Bank(Rig& rig, const Route& route, const Values& scores, Range own) : tokens(scores.rows) {
    const Choices all = run_route(rig, route, scores, Layout::dense);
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

  // It may be that no choice falls on them.
  static Bank at_random(Rig& rig, int64_t tokens, int64_t experts, Random& random) {
    const Route route = random_route(experts, random);
    const Values scores = random.values(tokens, experts);
    return {rig, route, scores, {random.between(0, experts - 1), experts}};
  }

  int64_t tokens;
  Choices choices;
  std::vector<Choice> list;
};

}  // namespace shardlm::test
