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

  int64_t tokens;
  Choices choices;
  std::vector<Choice> list;
};

}  // namespace shardlm::test
