#include "launch/recovery/roster.h"

#include <gmock/gmock.h>

#include <random>

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::IsEmpty;

Roster five_ranks() {
  return {{{"a", 2}, {"b", 2}, {"c", 1}}, /*host_timeout=*/30s};
}

std::vector<int> lose(Roster& roster, const Loss& loss, Roster::Time now = {}) {
  return roster.lose({&loss, 1}, now);
}

TEST(Roster, NumbersALostRankAsThePresentJobDoes) {
  Roster roster = five_ranks();
  EXPECT_THAT(lose(roster, {.rank = 1}), ElementsAre(1));
  EXPECT_THAT(lose(roster, {.rank = 1}), ElementsAre(2));
  EXPECT_THAT(roster.working(), ElementsAre(0, 3, 4));
}

TEST(Roster, LosesOneRankOfAHostForOneThatHadNoNumberYet) {
  Roster roster = five_ranks();
  EXPECT_THAT(lose(roster, {.host = "b"}), ElementsAre(3));
  EXPECT_THAT(lose(roster, {.host = "b", .is_whole_host = true}), ElementsAre(2));
  EXPECT_EQ(roster.working_hosts().back().name, "c");
}

TEST(Roster, TakesBackOnlyAHostThatAnswers) {
  Roster roster = five_ranks();
  lose(roster, {.host = "b", .is_whole_host = true});
  EXPECT_THAT(roster.due(4s), IsEmpty());
  EXPECT_THAT(roster.due(5s), ElementsAre("b"));
  roster.answer("b", false, 6s);
  EXPECT_THAT(roster.due(10s), IsEmpty());
  EXPECT_THAT(roster.take_back(10s), IsEmpty());
  roster.answer("b", true, 11s);
  EXPECT_THAT(roster.take_back(12s), ElementsAre(2, 3));
}

TEST(Roster, CountsOnAHostOnlyWhileItGoesOnAnswering) {
  Roster roster = five_ranks();
  lose(roster, {.host = "b", .is_whole_host = true});
  roster.answer("b", true, 5s);
  roster.doubt_old_answers(15s);
  EXPECT_EQ(roster.count_usable(), 5);
  EXPECT_THAT(roster.due(15s), ElementsAre("b"));
  roster.doubt_old_answers(16s);
  EXPECT_EQ(roster.count_usable(), 3);
}

TEST(Roster, LeavesOutForAnHourARankThatFailsSoonAfterEachReturn) {
  for (const Roster::Time stay : {300s, 301s}) {
    Roster roster = five_ranks();
    Roster::Time now{};
    for (int returns = 0; returns < 2; ++returns) {
      lose(roster, {.rank = 4}, now);
      roster.answer("c", true, now += 5s);
      ASSERT_THAT(roster.take_back(now), ElementsAre(4));
      now += stay;
    }
    lose(roster, {.rank = 4}, now);
    EXPECT_EQ(roster.due(now + 59min).empty(), stay == 300s);
    EXPECT_THAT(roster.due(now + 1h), ElementsAre("c"));
  }
}

TEST(Roster, AlwaysKeepsRank0OnTheFirstHost) {
  std::mt19937 random(1);
  Roster roster = five_ranks();
  for (Roster::Time now{}; now < 100h; now += 100s) {
    const auto any_rank = [&] { return static_cast<int>(random() % roster.working().size()); };
    const std::vector<Loss> losses{{.rank = any_rank()},
                                   {.rank = any_rank()},
                                   {.host = "a", .is_whole_host = random() % 2 == 0}};
    roster.lose(losses, now);
    ASSERT_EQ(roster.working_hosts().at(0).name, "a");
    for (const std::string& host : roster.due(now)) {
      roster.answer(host, random() % 2 == 0, now);
    }
    roster.take_back(now);
  }
}

}  // namespace
}  // namespace shardlm
