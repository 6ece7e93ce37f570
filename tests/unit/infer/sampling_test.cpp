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
    by_position.at(draw(weighted, Noise({.seed = 7}, index))) += 1.0 / draws;
    by_seed.at(draw(weighted, Noise({.seed = static_cast<uint64_t>(index)}, 7))) += 1.0 / draws;
    by_choice.at(draw(weighted, Noise({.seed = 7, .choice = index}, 7))) += 1.0 / draws;
  }
  for (const Candidate& candidate : weighted) {
    EXPECT_NEAR(by_position.at(candidate.id), candidate.score / 2, 0.012);
    EXPECT_NEAR(by_seed.at(candidate.id), candidate.score / 2, 0.012);
    EXPECT_NEAR(by_choice.at(candidate.id), candidate.score / 2, 0.012);
  }
}

TEST(Sampling, DrawsAreFairWithinABlockOfNoiseAndAcrossBlocks) {
  std::vector<Candidate> weighted{{5000, 150}};
  for (int32_t id = 0; id < 150; ++id) {
    weighted.push_back({id, 1});
  }
  constexpr int draws = 12'000;
  std::vector<int> counts(5001);
  for (int position = 0; position < draws; ++position) {
    ++counts.at(draw(weighted, Noise({}, position)));
  }
  double chi_square = 0;
  for (const auto& [id, weight] : weighted) {
    const double expected = draws * weight / 300;
    chi_square += std::pow(counts[id] - expected, 2) / expected;
  }
  // For 150 degrees of freedom, one fair sample in a thousand is on each side of these.
  EXPECT_GT(chi_square, 102);
  EXPECT_LT(chi_square, 209);
}

TEST(Sampling, TheSameNoiseDrawsTheSameTokenAlmostAsOftenAsTwoModelsAllow) {
  const std::vector<Candidate> model{{0, 2}, {1, 1}, {2, 1}, {3, 1}, {4, 1}, {5, 1}, {6, 1}};
  const std::vector<Candidate> draft{{1, 1}, {2, 1}, {3, 1}, {4, 1}, {5, 1}, {6, 1}};
  int alike = 0;
  for (int position = 0; position < 4000; ++position) {
    const Noise noise({}, position);
    alike += draw(model, noise) == draw(draft, noise) ? 1 : 0;
  }
  EXPECT_NEAR(alike, 3000, 100);
}

}  // namespace
}  // namespace shardlm
