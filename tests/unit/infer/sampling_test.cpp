#include "infer/sample/sampling.h"

#include <gmock/gmock.h>

#include <cmath>

namespace shardlm {
namespace {

using testing::ElementsAre;

std::vector<int32_t> survivors(const Sampling& sampling, const std::vector<float>& logits) {
  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  for (const float logit : logits) {
    candidates.push_back({static_cast<int32_t>(candidates.size()), logit});
  }
  std::vector<int32_t> ids;
  for (const Candidate& candidate : keep_likely(sampling, candidates)) {
    ids.push_back(candidate.id);
  }
  return ids;
}

const std::vector<float> logits{std::log(0.1F), std::log(0.5F), std::log(0.15F), std::log(0.25F)};

TEST(Sampling, TiesGoToTheLowestId) {
  EXPECT_THAT(survivors({}, {1, 3, 3, 3}), ElementsAre(1));
  EXPECT_THAT(survivors({.temperature = 1, .top_k = 2}, {1, 3, 3, 3}), ElementsAre(1, 2));
}

TEST(Sampling, TopPKeepsTheTokenThatCrossesIt) {
  EXPECT_THAT(survivors({.temperature = 1, .top_p = 0.7F}, logits), ElementsAre(1, 3));
  EXPECT_THAT(survivors({.temperature = 1, .top_p = 0.8F}, logits), ElementsAre(1, 3, 2));
  EXPECT_THAT(survivors({.temperature = 1, .top_p = 0}, logits), ElementsAre(1));
  EXPECT_THAT(survivors({.temperature = 1, .top_p = 0}, {2, 2, 2}), ElementsAre(0));
}

TEST(Sampling, TopPCountsWhatTopKLeft) {
  EXPECT_THAT(survivors({.temperature = 1, .top_k = 2, .top_p = 0.6F}, logits), ElementsAre(1));
}

TEST(Sampling, MinPAppliesAfterTemperature) {
  EXPECT_THAT(survivors({.temperature = 1, .min_p = 0.4F}, logits), ElementsAre(1, 3));
  EXPECT_THAT(survivors({.temperature = 0.5F, .min_p = 0.4F}, logits), ElementsAre(1));
}

TEST(Sampling, ExtremeValuesLeaveOnlyPossibleTokens) {
  EXPECT_THAT(survivors({.temperature = 1, .top_k = 99}, {ruled_out, 0, ruled_out}),
              ElementsAre(1));
  EXPECT_THAT(survivors({.temperature = 1e-42F}, logits), ElementsAre(1));
}

TEST(Sampling, DrawsFollowTheWeightsAcrossPositionsSeedsAndChoices) {
  const std::vector<Candidate> weighted{{0, 1}, {1, 0.25F}, {2, 0.75F}};
  constexpr int draws = 20'000;
  std::vector<double> by_position(3);
  std::vector<double> by_seed(3);
  std::vector<double> by_choice(3);
  for (int index = 0; index < draws; ++index) {
    by_position.at(draw(weighted, uniform({.seed = 7}, index))) += 1.0 / draws;
    by_seed.at(draw(weighted, uniform({.seed = static_cast<uint64_t>(index)}, 7))) += 1.0 / draws;
    by_choice.at(draw(weighted, uniform({.seed = 7, .choice = index}, 7))) += 1.0 / draws;
  }
  for (const Candidate& candidate : weighted) {
    EXPECT_NEAR(by_position.at(candidate.id), candidate.score / 2, 0.012);
    EXPECT_NEAR(by_seed.at(candidate.id), candidate.score / 2, 0.012);
    EXPECT_NEAR(by_choice.at(candidate.id), candidate.score / 2, 0.012);
  }
}

}  // namespace
}  // namespace shardlm
