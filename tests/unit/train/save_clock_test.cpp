#include "train/checkpoint/save_clock.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace shardlm {
namespace {

struct SimulatedRun {
  double first_save_s = 0;
  double longest_pause_s = 0;
  double saving_share = 0;
  // Were the run stopped at the worst moment.
  double worst_saving_share = 0;

  SimulatedRun(int64_t bytes, double save_s, double length_s) {
    SaveClock clock(bytes);
    double now_s = 0;
    double spent_s = 0;
    double last_s = 0;
    while (now_s - spent_s < length_s) {
      now_s += 0.25;
      longest_pause_s = std::max(longest_pause_s, now_s - last_s);
      if (!clock.is_due(now_s, (now_s - spent_s) / length_s)) continue;
      if (first_save_s == 0) first_save_s = now_s;
      now_s += save_s;
      spent_s += save_s;
      last_s = now_s;
      clock.note_save(now_s, save_s);
      worst_saving_share = std::max(worst_saving_share, spent_s / now_s);
    }
    saving_share = spent_s / now_s;
  }
};

TEST(SaveClock, SavesASmallRunWithinSecondsAndThenEveryTenMinutes) {
  const SimulatedRun run(3'000'000, 0.02, 86400);
  EXPECT_EQ(run.first_save_s, 2);
  EXPECT_NEAR(run.longest_pause_s, 600, 1);
}

TEST(SaveClock, TakesAtMostATwentiethOfARunOfAnyLength) {
  for (const double bytes : {1e6, 1e8, 2e9, 1e11}) {
    for (const double bytes_per_s : {160e6, 2e9}) {
      for (int length_s = 1; length_s < 100'000; length_s += 1 + (length_s / 4)) {
        const SimulatedRun run(static_cast<int64_t>(bytes), bytes / bytes_per_s, length_s);
        EXPECT_LE(run.saving_share, 0.05) << bytes << " at " << bytes_per_s << " for " << length_s;
      }
      EXPECT_GT(SimulatedRun(static_cast<int64_t>(bytes), bytes / bytes_per_s, 86400).first_save_s,
                0);
    }
  }
}

TEST(SaveClock, FindsOutWithinTheHourThatALargeModelsDiskIsFast) {
  const SimulatedRun run(100'000'000'000, 100, 86400);
  EXPECT_LT(run.longest_pause_s, 3600);
  EXPECT_LE(run.worst_saving_share, 0.05);
}

TEST(SaveClock, MakesUpForASlowDisk) {
  SaveClock clock(200'000'000);
  clock.note_save(50, 20);
  EXPECT_FALSE(clock.is_due(799, 0.01));
  EXPECT_TRUE(clock.is_due(1001, 0.01));
}

TEST(SaveClock, SavesAgainAfterANightsSuspensionInTheMiddleOfASave) {
  SaveClock clock(1'000'000);
  clock.note_save(40'000, 39'000);
  EXPECT_TRUE(clock.is_due(40'600, 0.01));
}

}  // namespace
}  // namespace shardlm
