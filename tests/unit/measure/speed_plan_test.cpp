#include "measure/plan/speed_plan.h"

#include <gtest/gtest.h>

namespace shardlm {
namespace {

CutEstimate cut(int hosts, int stages, SpeedEstimate speed, bool fits = true) {
  return {.hosts = hosts, .stages = stages, .speed = speed, .fits = fits};
}

TEST(Recommend, MoreHostsHaveToGainClearly) {
  EXPECT_EQ(recommend({cut(1, 1, {100, 10}), cut(2, 1, {110, 11})}, 512), 0);
  EXPECT_EQ(recommend({cut(1, 1, {100, 10}), cut(2, 1, {120, 12})}, 512), 1);
}

TEST(Recommend, LongPromptsFavourTheCutThatReadsThemFaster) {
  const std::vector cuts{cut(1, 1, {100, 10}), cut(2, 1, {120, 18}), cut(2, 2, {180, 10})};
  EXPECT_EQ(recommend(cuts, 512), 1);
  EXPECT_EQ(recommend(cuts, 8192), 2);
}

TEST(Recommend, OnlyWhatFits) {
  EXPECT_EQ(recommend({cut(1, 1, {100, 10}, false), cut(2, 1, {10, 1})}, 512), 1);
  EXPECT_EQ(recommend({cut(1, 1, {100, 10}, false)}, 512), std::nullopt);
}

}  // namespace
}  // namespace shardlm
