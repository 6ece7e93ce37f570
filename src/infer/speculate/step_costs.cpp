#include "infer/speculate/step_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardlm {
namespace {

// Standard deviations: of one step's time, of the level from step to step, and of an unknown slope.
constexpr double timing_noise = 0.05;
constexpr double level_noise = 0.03;
constexpr double slope_doubt = 0.3;
// At each step, so much of what is known of the slopes is forgotten.
constexpr double forgetting = 0.002;
// In standard deviations: a slope's benefit of the doubt, and the most that one step may surprise.
constexpr double hope = 0.5;
constexpr double greatest_surprise = 2.5;

}  // namespace

// A GPU launches a new size kernel by kernel, then records it, and only then replays it.
StepCosts::StepCosts(bool on_host) : warm_up_steps_(on_host ? 0 : 2) {
  // Memory bounds a step of fewer tokens than about this, and arithmetic one of more.
  const double knee = on_host ? 6 : 60;
  prior_.mean[0] = std::log(1e-9);
  prior_.covariance[0][0] = 1;
  for (size_t row = 1; row < sizes.size(); ++row) {
    prior_.mean[row] = sizes[row] / (sizes[row] + knee);
    for (size_t column = 1; column < sizes.size(); ++column) {
      const double closeness =
          1.0 * std::min(sizes[row], sizes[column]) / std::max(sizes[row], sizes[column]);
      prior_.covariance[row][column] = slope_doubt * slope_doubt * closeness * closeness;
    }
  }
  belief_ = prior_;
}

StepCosts::Terms StepCosts::shares_of(int64_t tokens) {
  Terms shares{1};
  for (size_t index = 1; index < sizes.size() && sizes[index - 1] < tokens; ++index) {
    const int64_t end =
        index + 1 == sizes.size() ? tokens : std::min<int64_t>(tokens, sizes[index]);
    shares[index] = std::log(static_cast<double>(end) / sizes[index - 1]);
  }
  return shares;
}

void StepCosts::drift() {
  for (size_t row = 1; row < sizes.size(); ++row) {
    belief_.mean[row] += forgetting / 2 * (prior_.mean[row] - belief_.mean[row]);
    belief_.covariance[row][0] = belief_.covariance[0][row] *= 1 - (forgetting / 2);
    for (size_t column = 1; column < sizes.size(); ++column) {
      double& own = belief_.covariance[row][column];
      own += forgetting * (prior_.covariance[row][column] - own);
    }
  }
  belief_.covariance[0][0] += level_noise * level_noise;
}

void StepCosts::record(int64_t tokens, double seconds) {
  if (warm_up_steps_ > 0 && warmed_up_[tokens] < warm_up_steps_) {
    ++warmed_up_[tokens];
    return;
  }
  const Terms shares = shares_of(tokens);
  const auto total = [&](const Terms& terms) {
    return std::inner_product(terms.begin(), terms.end(), shares.begin(), 0.0);
  };
  drift();
  const double error = std::log(std::max(seconds, 1e-9)) - total(belief_.mean);
  Terms spread{};
  std::ranges::transform(belief_.covariance, spread.begin(), total);
  const double variance = total(spread) + (timing_noise * timing_noise);
  const double limit = greatest_surprise * std::sqrt(variance);

  // A stall, or a sudden change of pace, says nothing of the slopes.
  if (!has_level_ || std::abs(error) > limit) {
    belief_.mean[0] += has_level_ ? std::copysign(limit / 2, error) : error;
    belief_.covariance[0][0] += limit * limit / 4;
    has_level_ = true;
    return;
  }
  for (size_t row = 0; row < sizes.size(); ++row) {
    belief_.mean[row] += spread[row] / variance * error;
    for (size_t column = 0; column < sizes.size(); ++column) {
      belief_.covariance[row][column] -= spread[row] * spread[column] / variance;
    }
  }
}

double StepCosts::seconds(int64_t tokens, int64_t drafts) const {
  const Terms without = shares_of(tokens);
  const Terms with = shares_of(tokens + drafts);
  double logarithm = 0;
  for (size_t index = 0; index < sizes.size(); ++index) {
    const double mean = belief_.mean[index];
    // No token is quite free, and none takes much more than its share.
    const double hoped =
        std::clamp(mean - (hope * std::sqrt(belief_.covariance[index][index])), 0.03, 1.5);
    logarithm += (without[index] * mean) + ((with[index] - without[index]) * hoped);
  }
  return std::exp(logarithm);
}

}  // namespace shardlm
