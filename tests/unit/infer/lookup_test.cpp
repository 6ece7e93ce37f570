#include "infer/speculate/lookup.h"

#include <gmock/gmock.h>

#include "counting.h"

namespace shardlm {
namespace {

using testing::ElementsAre;

std::vector<int32_t> guesses(Lookup& lookup, int count) {
  std::vector<int32_t> tokens;
  Trail trail = lookup.trail();
  for (; count > 0; --count) {
    const std::optional<Guess> guess = lookup.guess(trail);
    if (!guess) break;
    tokens.push_back(guess->token);
    trail.push(guess->token);
  }
  return tokens;
}

void follow(Lookup& lookup, const std::vector<int32_t>& tokens) {
  for (const int32_t token : tokens) {
    lookup.guess(lookup.trail());
    lookup.push(token);
  }
}

TEST(Lookup, GoesOnAsTheLongestMatchDid) {
  const ReplyHistory history;
  Lookup lookup(history, "", std::vector{1, 2, 3, 4, 5, 9, 3, 7, 8, 1, 2, 3});
  EXPECT_THAT(guesses(lookup, 3), ElementsAre(4, 5, 9));
}

TEST(Lookup, HasNoGuessAfterANewToken) {
  const ReplyHistory history;
  Lookup lookup(history, "", counting(20));
  EXPECT_THAT(guesses(lookup, 3), ElementsAre());
}

TEST(Lookup, TakesUpItsSourceAgainAfterAChangedToken) {
  const ReplyHistory history;
  Lookup lookup(history, "", counting(20));
  follow(lookup, {0, 1, 2, 3, 4, 99});
  EXPECT_THAT(guesses(lookup, 3), ElementsAre(6, 7, 8));
}

TEST(Lookup, FindsAMatchBehindManyLaterPlacesOfItsLastToken) {
  std::vector<int32_t> prompt{1, 2, 3, 4};
  for (int32_t other = 100; other < 5000; ++other) {
    prompt.insert(prompt.end(), {3, other});
  }
  const ReplyHistory history;
  Lookup lookup(history, "", counting(3, 1, prompt));
  EXPECT_THAT(guesses(lookup, 1), ElementsAre(4));
}

TEST(Lookup, SeesEarlierRepliesOnlyOfItsOwnSaltAndUpToTheirEnds) {
  ReplyHistory history;
  history.add("north", counting(5));
  history.add("north", counting(5, 50));
  Lookup own(history, "north", counting(3));
  EXPECT_THAT(guesses(own, 9), ElementsAre(3, 4));
  for (const char* salt : {"south", ""}) {
    Lookup other(history, salt, counting(3));
    EXPECT_THAT(guesses(other, 9), ElementsAre());
  }
}

TEST(ReplyHistory, ForgetsTheOldestReplies) {
  ReplyHistory history;
  history.add("old", counting(5));
  for (int reply = 0; reply < 3; ++reply) {
    history.add("new", std::vector(140'000, 7));
  }
  EXPECT_THAT(history.find("old"), ElementsAre(nullptr, nullptr));
  EXPECT_THAT(history.find("new"), testing::Each(testing::NotNull()));
}

TEST(Acceptance, LearnsWhatAKindOfGuessIsWorthAndSoonerForOneReply) {
  Acceptance acceptance;
  Acceptance::ReplyBias reply{};
  const Guess guess{.usual_chance = 0.9};
  for (int index = 0; index < 400; ++index) {
    acceptance.learn(acceptance.rate(guess, reply), index % 4 == 0, reply);
  }
  EXPECT_NEAR(acceptance.rate(guess, reply).chance, 0.25, 0.03);
  EXPECT_THAT(acceptance.rate(guess, {}).chance,
              testing::AllOf(testing::Gt(0.5), testing::Lt(0.88)));
}

}  // namespace
}  // namespace shardlm
