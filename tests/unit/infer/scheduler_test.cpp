#include "infer/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace shardlm {
namespace {

std::vector<int32_t> counting(int64_t count, int32_t first = 0) {
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

struct Step {
  explicit Step(Scheduler& scheduler) { scheduler.plan_step(plan, predicted); }

  StepPlan plan;
  std::vector<SequenceId> predicted;
};

TEST(Scheduler, ReadsALongPromptInChunksAndPredictsOnlyAtItsEnd) {
  Scheduler scheduler({.tokens = 100}, 4);
  const SequenceId id = scheduler.add(counting(150));

  const Step first(scheduler);
  EXPECT_EQ(first.plan.tokens, counting(100));
  EXPECT_TRUE(first.predicted.empty());

  const Step second(scheduler);
  EXPECT_EQ(second.plan.tokens, counting(50, 100));
  EXPECT_EQ(second.plan.runs.at(0).position, 100);
  EXPECT_EQ(second.plan.predicting, std::vector{49});
  EXPECT_EQ(second.predicted, std::vector{id});
  EXPECT_TRUE(Step(scheduler).plan.empty());
}

TEST(Scheduler, ANewPromptDoesNotHoldUpAReply) {
  Scheduler scheduler({.tokens = 10}, 8);
  const SequenceId replying = scheduler.add(counting(3));
  const Step prompt(scheduler);
  scheduler.append(replying, 77);
  scheduler.add(counting(100));

  const Step mixed(scheduler);
  EXPECT_EQ(mixed.plan.tokens, (std::vector{77, 0, 1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_EQ(mixed.predicted, std::vector{replying});
}

TEST(Scheduler, RestartReadsOnlyWhatChanged) {
  Scheduler scheduler({}, 4);
  const SequenceId id = scheduler.add(counting(200));
  const Step prompt(scheduler);

  std::vector<int32_t> changed = counting(70);
  changed.insert(changed.end(), {-1, -2});
  scheduler.restart(id, changed);
  EXPECT_EQ(scheduler.free_pages(), 2);
  EXPECT_EQ(Step(scheduler).plan.tokens, (std::vector{-1, -2}));

  scheduler.restart(id, changed);
  EXPECT_EQ(Step(scheduler).plan.tokens, std::vector{-2});
}

TEST(Scheduler, ForgettingProgressReadsThePromptAgain) {
  Scheduler scheduler({}, 1);
  const SequenceId id = scheduler.add(counting(5));
  const Step prompt(scheduler);
  scheduler.append(id, 9);
  scheduler.forget_progress();
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(5));
}

// Stands in for the KV cache: each slot remembers the token that was last written to it.
class TokenCache {
 public:
  explicit TokenCache(int64_t pages) : slots_(pages * page_tokens, -1) {}

  // Returns all that the run's last token would attend to.
  std::vector<int32_t> write(const StepPlan& plan, const Run& run) {
    std::vector<int32_t> seen;
    for (int32_t position = 0; position < run.position + run.tokens; ++position) {
      const int32_t page = plan.pages.at(run.first_page + (position / page_tokens));
      int32_t& slot = slots_.at((page * page_tokens) + (position % page_tokens));
      if (position >= run.position) {
        slot = plan.tokens.at(run.first_token + position - run.position);
      }
      seen.push_back(slot);
    }
    return seen;
  }

 private:
  std::vector<int32_t> slots_;
};

void run_random_workload(int seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  const int64_t pages = 3 + up_to(6);
  const StepLimits limits{.tokens = up_to(120), .sequences = up_to(5)};
  Scheduler scheduler(limits, pages);
  TokenCache cache(pages);
  std::map<SequenceId, int64_t> tokens_to_come;
  for (int32_t index = 0; index < 6; ++index) {
    tokens_to_come[scheduler.add(counting(up_to(150), 1000 * index))] = up_to(100);
  }

  while (!tokens_to_come.empty()) {
    const Step step(scheduler);
    ASSERT_FALSE(step.plan.empty());
    ASSERT_LE(std::ssize(step.plan.tokens), limits.tokens);
    ASSERT_LE(std::ssize(step.plan.runs), limits.sequences);
    std::map<int32_t, std::vector<int32_t>> seen_by_token;
    for (const Run& run : step.plan.runs) {
      seen_by_token[run.first_token + run.tokens - 1] = cache.write(step.plan, run);
    }
    for (size_t row = 0; row < step.predicted.size(); ++row) {
      const SequenceId id = step.predicted[row];
      ASSERT_EQ(seen_by_token.at(step.plan.predicting.at(row)), scheduler.sequence(id).tokens);
      scheduler.append(id, static_cast<int32_t>(up_to(1'000'000)));
      if (--tokens_to_come.at(id) > 0) continue;
      scheduler.remove(id);
      tokens_to_come.erase(id);
    }
  }
  EXPECT_EQ(scheduler.free_pages(), pages);
}

TEST(Scheduler, WithTooFewPagesEverySequenceStillEndsAndSeesOnlyItsOwnTokens) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    run_random_workload(seed);
  }
}

}  // namespace
}  // namespace shardlm
