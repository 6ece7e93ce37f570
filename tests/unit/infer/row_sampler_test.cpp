#include "infer/sample/row_sampler.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

namespace shardlm {
namespace {

using testing::ElementsAre;

TEST(RowSampler, RepetitionCoversThePromptAndTheOtherPenaltiesOnlyTheReply) {
  const Sampling sampling{
      .repetition_penalty = 2, .presence_penalty = 1, .frequency_penalty = 0.25F};
  std::vector<float> logits{8, -8, 8, 8};
  RowSampler::penalize(sampling, TokenCounts().update(std::vector{0, 0, 1, 2, 2, 2}, 4), logits);
  EXPECT_THAT(logits, ElementsAre(4, -16, 2.5F, 8));
}

TEST(RowSampler, ABiasComesBeforeThePenalties) {
  std::vector<float> logits{1, 1};
  RowSampler::penalize({.repetition_penalty = 2, .logit_bias = {{0, 5}, {1, -3}}},
                       TokenCounts().update(std::vector{0}, 1), logits);
  EXPECT_THAT(logits, ElementsAre(3, -2));
}

TEST(TokenCounts, ReadsEachTokenOnceAndListsEachIdOnce) {
  TokenCounts counts;
  std::vector<int32_t> tokens(8000, 7);
  tokens.front() = 3;
  counts.update(tokens, 2);
  // It would see this if it walked the sequence again.
  tokens.front() = 4;
  tokens.push_back(5);
  using testing::FieldsAre;
  EXPECT_THAT(counts.update(tokens, 2),
              ElementsAre(FieldsAre(3, 0), FieldsAre(7, 7998), FieldsAre(5, 1)));
}

TEST(RowSampler, ChoosesNothingIfNoTokenIsPossible) {
  EXPECT_EQ(RowSampler().choose({.temperature = 1}, std::vector(300, ruled_out), 0), std::nullopt);
}

// Flat or peaked, some with many ties, and some with most tokens ruled out as by a grammar.
std::vector<float> random_logits(std::mt19937& random) {
  std::normal_distribution<float> normal(0, std::array{0.1F, 2.0F, 8.0F}.at(random() % 3));
  const bool has_ties = random() % 3 == 0;
  const bool is_masked = random() % 3 == 0;
  std::vector<float> logits(1 + (random() % 3000));
  for (float& logit : logits) {
    logit = has_ties ? std::round(normal(random)) : normal(random);
    if (is_masked && random() % 50 > 0) logit = ruled_out;
  }
  logits.back() = 0;
  return logits;
}

int32_t weigh_all_and_draw(const Sampling& sampling, std::span<const float> logits,
                           int64_t position) {
  std::vector<Candidate> candidates;
  for (const float logit : logits) {
    candidates.push_back({static_cast<int32_t>(candidates.size()), logit});
  }
  return draw(keep_likely(sampling, candidates), Noise(sampling, position));
}

TEST(RowSampler, ChoosesTheTokenThatWeighingThemAllWould) {
  const std::vector<Sampling> samplings{{},
                                        {.temperature = 1},
                                        {.temperature = 0.05F},
                                        {.temperature = 0.7F, .top_k = 9},
                                        {.temperature = 2, .top_k = 100, .top_p = 0.9F},
                                        {.temperature = 1, .top_p = 0},
                                        {.temperature = 1, .top_p = 0.5F},
                                        {.temperature = 0.8F, .top_p = 0.99F, .min_p = 0.01F},
                                        {.temperature = 1.5F, .min_p = 0.05F}};
  RowSampler sampler;
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const std::vector<float> logits = random_logits(random);
    for (size_t index = 0; index < samplings.size(); ++index) {
      ASSERT_EQ(sampler.choose(samplings[index], logits, seed),
                weigh_all_and_draw(samplings[index], logits, seed))
          << "seed " << seed << ", sampling " << index;
    }
  }
}

}  // namespace
}  // namespace shardlm
