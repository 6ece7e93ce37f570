#include "infer/speculate/step_costs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace shardlm {
namespace {

// Bound by memory up to four tokens.
double made_up_seconds(int64_t tokens) {
  return 0.015 * static_cast<double>(std::max<int64_t>(4, tokens));
}

TEST(StepCosts, LearnTheCurveThroughNoiseStallsAndChangesOfPace) {
  for (int seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::lognormal_distribution<double> noise(0, 0.04);
    StepCosts costs;
    double pace = 1;
    for (int step = 0; step < 600; ++step) {
      if (step % 70 == 69) pace = pace == 1 ? 1.35 : 1;
      const int64_t tokens = 1 + static_cast<int64_t>(random() % 12);
      costs.record(tokens,
                   made_up_seconds(tokens) * pace * noise(random) * (step % 90 == 0 ? 20 : 1));
    }
    EXPECT_NEAR(costs.seconds(1) / (made_up_seconds(1) * pace), 1, 0.1) << seed;
    for (const int64_t drafts : {1, 3, 7, 11}) {
      const double ratio = costs.seconds(1, drafts) / costs.seconds(1);
      EXPECT_NEAR(ratio / (made_up_seconds(1 + drafts) / made_up_seconds(1)), 1, 0.12) << seed;
    }
  }
}

TEST(StepCosts, ExpectADraftToCostLittleAloneAndMuchUnderLoad) {
  StepCosts costs;
  costs.record(1, 0.06);
  EXPECT_LT(costs.seconds(1, 2) / costs.seconds(1), 1.25);
  // As a share of what a reply's own token costs.
  EXPECT_GT(32 * ((costs.seconds(32, 1) / costs.seconds(32)) - 1), 0.7);
}

TEST(StepCosts, OnAGpuExpectCheapDraftsAndIgnoreStepsThatAreNotYetReplayed) {
  StepCosts costs(/*on_host=*/false);
  for (const double seconds : {0.1, 0.01, 0.002}) {
    costs.record(1, seconds);
  }
  costs.record(8, 0.004);
  costs.record(8, 0.004);
  EXPECT_NEAR(costs.seconds(1), 0.002, 1e-6);
  EXPECT_LT(costs.seconds(1, 7), 0.0024);
}

TEST(StepCosts, GiveDraftsAnotherChanceLongAfterTheyWereDear) {
  StepCosts costs;
  for (int step = 0; step < 100; ++step) {
    costs.record(1 + (step % 2), 0.01 * (1 + (step % 2)));
  }
  EXPECT_GT(costs.seconds(1, 1) / costs.seconds(1), 1.85);
  for (int step = 0; step < 2000; ++step) {
    costs.record(1, 0.01);
  }
  EXPECT_LT(costs.seconds(1, 1) / costs.seconds(1), 1.3);
}

}  // namespace
}  // namespace shardlm
