// The optimizers and the sum of squares, against their formulas.
#include <cmath>
#include <vector>

#include "unit/device/suite.h"
#include "unit/device/training_reference.h"

namespace shardlm::test {
namespace {

// A few f32 operations lose no more than this share of their terms.
constexpr double step_error = 1e-6;

Estimate sum_of(double first, double second) {
  return {first + second, step_error * (std::abs(first) + std::abs(second))};
}

int64_t any_count(int64_t most, Random& random) {
  const int64_t usual = awkward_size(300, random);
  return random.pick<int64_t>({0, usual, usual, usual, usual, random.between(most / 2, most)});
}

Tensor state(Rig& rig, const Values& values, Random& random) {
  return rig.output(values, 1, values.columns, DType::f32, any_layout(random));
}

// An Update, and the values that it starts from.
struct Step {
  Step(Rig& rig, int64_t count, Random& random)
      : weights(random.values(1, count, random.pick({1e-3, 1.0}))),
        gradient(random.values(1, count, random.pick({1e-7, 1.0}))),
        update{.weights = state(rig, weights, random),
               .gradient = rig.input(gradient, DType::f32, any_layout(random)),
               .gradient_scale = random.pick({1.0F, 0.3F}),
               .learning_rate = random.pick({0.1F, 1e-3F}),
               .decoupled_decay = random.pick({0.0F, 0.2F}),
               .coupled_decay = random.pick({0.0F, 0.05F})} {
    if (random.coin()) update.rounded = rig.output(1, count, DType::bf16, any_layout(random));
  }

  Estimate gradient_at(int64_t index) const {
    return sum_of(gradient[0][index] * update.gradient_scale,
                  weights[0][index] * update.coupled_decay);
  }

  // The weights are to have moved against these by the learning rate.
  void expect_descent(Rig& rig, const Estimates& directions) const {
    const double rate = update.learning_rate;
    Estimates expected(1, weights.columns);
    for (int64_t index = 0; index < weights.columns; ++index) {
      const auto [direction, error] = directions[0][index];
      expected[0][index] =
          sum_of(weights[0][index] * (1 - (rate * update.decoupled_decay)), -rate * direction);
      expected[0][index].error += rate * error;
    }
    const Values actual = rig.read(update.weights);
    EXPECT_TRUE(within(actual, expected));
    EXPECT_TRUE(same_bits(rig.read(update.gradient), gradient));
    if (!update.rounded.empty()) {
      EXPECT_TRUE(same_bits(rig.read(update.rounded), rounded(actual, DType::bf16)));
    }
  }

  Values weights;
  Values gradient;
  Update update;
};

// kept * previous + added * term
Estimate blended(double kept, double previous, double added, Estimate term) {
  Estimate result = sum_of(kept * previous, added * term.value);
  result.error += added * term.error;
  return result;
}

AdamUpdate any_adam(Rig& rig, const Step& step, Random& random) {
  const int64_t count = step.weights.columns;
  const auto number = random.pick({1, 2, 1000});
  const double size = number == 1 ? 0 : random.pick({1e-7, 1.0});
  Values second = random.values(1, count, size * size);
  std::ranges::transform(second.cells, second.cells.begin(), [](double x) { return std::abs(x); });
  const double beta2 = random.pick({0.95, 0.999, 0.99999});
  return {.update = step.update,
          .first = state(rig, random.values(1, count, size), random),
          .second = state(rig, second, random),
          .beta1 = 0.9,
          .beta2 = beta2,
          .epsilon = random.pick({1e-8F, 1e-3F}),
          .first_correction = static_cast<float>(1 - std::pow(0.9, number)),
          .second_correction = static_cast<float>(1 - std::pow(beta2, number))};
}

void check_adam(Rig& rig, int64_t count, Random& random) {
  const Step step(rig, count, random);
  const AdamUpdate kernel = any_adam(rig, step, random);
  const Values old_first = rig.read(kernel.first);
  const Values old_second = rig.read(kernel.second);
  rig.queue().run(kernel);
  const Values new_first = rig.read(kernel.first);
  const Values new_second = rig.read(kernel.second);

  Estimates first(1, count);
  Estimates second(1, count);
  Estimates directions(1, count);
  for (int64_t index = 0; index < count; ++index) {
    const Estimate gradient = step.gradient_at(index);
    first[0][index] = blended(kernel.beta1, old_first[0][index], 1 - kernel.beta1, gradient);
    second[0][index] =
        blended(kernel.beta2, old_second[0][index], 1 - kernel.beta2, product(gradient, gradient));
    const double spread = std::sqrt(new_second[0][index] / kernel.second_correction);
    directions[0][index] =
        sum_of(new_first[0][index] / kernel.first_correction / (spread + kernel.epsilon), 0);
  }
  EXPECT_TRUE(within(new_first, first));
  EXPECT_TRUE(within(new_second, second));
  step.expect_descent(rig, directions);
}

TEST_P(Kernels, AdamUpdateIsRight) {
  with_seeds_twice(40, [&](Random& random) {
    check_adam(rig(), any_count(sized(40000, 2000), random), random);
  });
}

TEST_P(Kernels, AdamUpdateGivesAnElementTheSameBitsWhereverItStands) {
  with_seeds(12, [&](Random& random) {
    const int64_t count = random.between(1, sized(2000, 200));
    const auto updated = [&](const std::vector<Range>& pieces, Random same) {
      const AdamUpdate whole = any_adam(rig(), Step(rig(), count, same), same);
      for (const Range piece : pieces) {
        AdamUpdate kernel = whole;
        for (Tensor* tensor : {&kernel.update.weights, &kernel.update.gradient,
                               &kernel.update.rounded, &kernel.first, &kernel.second}) {
          if (!tensor->empty()) *tensor = tensor->slice_columns(piece);
        }
        rig().queue().run(kernel);
      }
      Values result = rig().read(whole.update.weights);
      result.append_rows(rig().read(whole.first));
      result.append_rows(rig().read(whole.second));
      return result;
    };
    const std::vector<Range> pieces = random.pieces(count, 70);
    EXPECT_TRUE(same_bits(updated(pieces, random), updated({{0, count}}, random)));
  });
}

TEST_P(Kernels, SgdUpdateIsRight) {
  with_seeds_twice(32, [&](Random& random) {
    const int64_t count = any_count(sized(40000, 2000), random);
    const Step step(rig(), count, random);
    const Values velocity = random.values(1, count);
    const bool has_velocity = random.coin();
    const SgdUpdate kernel{step.update, has_velocity ? state(rig(), velocity, random) : Tensor(),
                           0.9F};
    rig().queue().run(kernel);
    Estimates directions(1, count);
    for (int64_t index = 0; index < count; ++index) {
      directions[0][index] = blended(has_velocity ? kernel.momentum : 0, velocity[0][index], 1,
                                     step.gradient_at(index));
    }
    if (has_velocity) {
      EXPECT_TRUE(within(rig().read(kernel.velocity), directions));
    }
    step.expect_descent(rig(), directions);
  });
}

void check_sum_squares(Rig& rig, const Values& input, Random& random) {
  const SumSquares kernel{rig.input(input, DType::f32, any_layout(random)),
                          rig.output(1, 1, DType::f32, any_layout(random))};
  rig.queue().run(kernel);
  Estimates expected(1, 1);
  for (const double value : input.cells) {
    expected[0][0] = plus(expected[0][0], value * value);
  }
  EXPECT_TRUE(within(rig.read(kernel.output), expected));
}

TEST_P(Kernels, SumSquaresIsRightAtAnyLength) {
  with_seeds_twice(16, [&](Random& random) {
    check_sum_squares(rig(), random.values(1, any_count(sized(300000, 9000), random)), random);
  });
  with_seed([&](Random& random) {
    check_sum_squares(rig(), Values(), random);
    // Added one at a time in f32, each of these would vanish beside the first.
    Values input(1, sized(1 << 20, 1 << 14), 0x1p-13);
    input[0][0] = 1;
    check_sum_squares(rig(), input, random);
  });
}

}  // namespace
}  // namespace shardlm::test
