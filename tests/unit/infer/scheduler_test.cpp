#include "infer/schedule/scheduler.h"

#include <gmock/gmock.h>

#include "unit/infer/counting.h"

namespace shardlm {
namespace {

using testing::ElementsAre;

Scheduler with_pages(int64_t pages, StepLimits limits = {}) {
  return {limits, {{}, {pages}, {pages}}};
}

struct Step {
  explicit Step(Scheduler& scheduler) { scheduler.plan_step(plan, predicted); }

  StepPlan plan;
  std::vector<Prediction> predicted;
};

TEST(Scheduler, ReadsALongPromptInChunksAndPredictsOnlyAtItsEnd) {
  Scheduler scheduler = with_pages(4, {.tokens = 100});
  const SequenceId id = scheduler.add(counting(150));

  const Step first(scheduler);
  EXPECT_EQ(first.plan.tokens, counting(100));
  EXPECT_TRUE(first.predicted.empty());

  const Step second(scheduler);
  EXPECT_EQ(second.plan.tokens, counting(50, 100));
  EXPECT_EQ(second.plan.runs.at(0).position, 100);
  EXPECT_EQ(second.plan.predicting, std::vector{49});
  EXPECT_THAT(second.predicted, ElementsAre(Prediction{id, 150}));
  EXPECT_TRUE(Step(scheduler).plan.empty());
}

TEST(Scheduler, CutsPromptsAndRepliesIntoEnoughStepsForAPipeline) {
  Scheduler scheduler = with_pages(40);
  const auto sizes_of_steps = [&] {
    std::vector<size_t> sizes;
    StepPlan plan;
    std::vector<Prediction> predicted;
    for (scheduler.plan_step(plan, predicted, 2); !plan.empty();
         scheduler.plan_step(plan, predicted, 2)) {
      sizes.push_back(plan.tokens.size());
    }
    return sizes;
  };
  const SequenceId prompt = scheduler.add(counting(800));
  EXPECT_EQ(sizes_of_steps(), std::vector<size_t>(8, 100));

  scheduler.append(prompt, 7);
  for (int reply = 0; reply < 4; ++reply) {
    scheduler.add(counting(1, reply));
  }
  EXPECT_THAT(sizes_of_steps(), ElementsAre(3, 2));
}

TEST(Scheduler, ALongPromptHoldsUpNeitherAReplyNorAShortPrompt) {
  Scheduler scheduler = with_pages(8, {.tokens = 10});
  scheduler.add(counting(100));
  const SequenceId id = scheduler.add(counting(3, 500));

  const Step prompts(scheduler);
  EXPECT_THAT(prompts.plan.tokens, ElementsAre(0, 1, 2, 3, 4, 5, 6, 500, 501, 502));
  EXPECT_THAT(prompts.predicted, ElementsAre(Prediction{id, 3}));

  scheduler.append(id, 77);
  const Step mixed(scheduler);
  EXPECT_THAT(mixed.plan.tokens, ElementsAre(7, 8, 9, 10, 11, 12, 13, 14, 15, 77));
  EXPECT_THAT(mixed.predicted, ElementsAre(Prediction{id, 4}));
}

TEST(Scheduler, ShortPromptsCannotHoldUpALongOneForEver) {
  Scheduler scheduler = with_pages(100, {.tokens = 10});
  const SequenceId id = scheduler.add(counting(100));
  for (int32_t index = 1; index <= 20; ++index) {
    scheduler.add(counting(10, 1000 * index));
    const Step step(scheduler);
  }
  EXPECT_EQ(scheduler.sequence(id).cached, 100);
}

TEST(Scheduler, ReusesTheFullPagesOfASequenceThatHasGone) {
  Scheduler scheduler = with_pages(8, {.tokens = 150});
  const SequenceId cancelled = scheduler.add(counting(400));
  const Step chunk(scheduler);
  scheduler.remove(cancelled);
  EXPECT_EQ(scheduler.pool().used(), 0);

  const SequenceId retry = scheduler.add(counting(200));
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(72, 128));
  EXPECT_EQ(scheduler.sequence(retry).reused, 128);
}

TEST(Scheduler, ReadsTheLastPageAgainForItsLogits) {
  Scheduler scheduler = with_pages(4);
  scheduler.add(counting(128));
  const Step prompt(scheduler);
  scheduler.add(counting(128));
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(64, 64));
}

TEST(Scheduler, ReadsOnceWhatPromptsThatArriveTogetherShare) {
  Scheduler scheduler = with_pages(5);
  for (int copy = 0; copy < 3; ++copy) {
    scheduler.add(counting(129));
  }
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(129));
  EXPECT_THAT(Step(scheduler).plan.tokens, ElementsAre(128, 128));
}

TEST(Scheduler, ScoresAPromptWholeAndNoFasterThanThereAreRowsOfLogits) {
  Scheduler scheduler = with_pages(4, {.sequences = 3});
  scheduler.add(counting(100));
  const Step cached(scheduler);

  const SequenceId id = scheduler.add(counting(100), /*scores_prompt=*/true);
  const Step scored(scheduler);
  EXPECT_EQ(scored.plan.tokens, counting(3));
  EXPECT_THAT(scored.predicted,
              ElementsAre(Prediction{id, 1}, Prediction{id, 2}, Prediction{id, 3}));
}

TEST(Scheduler, APromptWaitsForPagesRatherThanTakeAnOlderOnes) {
  Scheduler scheduler = with_pages(2);
  const SequenceId older = scheduler.add(counting(10));
  scheduler.add(counting(100, 500));
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(10));
  scheduler.remove(older);
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(100, 500));
  EXPECT_EQ(scheduler.preemptions(), 0);
}

TEST(Scheduler, TheYoungestGivesUpItsPagesAndReadsAgainOnlyThoseThatWereTaken) {
  Scheduler scheduler = with_pages(3);
  const SequenceId older = scheduler.add(counting(64));
  const SequenceId younger = scheduler.add(counting(70, 500));
  const Step prompts(scheduler);
  scheduler.append(older, 64);
  scheduler.append(younger, 570);

  EXPECT_THAT(Step(scheduler).plan.tokens, ElementsAre(64));
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(older);
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(7, 564));
  EXPECT_EQ(scheduler.sequence(younger).reused, 0);
}

// Reads the prompt, gives it the next token in its count, and drafts those that follow.
SequenceId add_with_draft(Scheduler& scheduler, int32_t prompt_length, int32_t draft_length) {
  const SequenceId id = scheduler.add(counting(prompt_length));
  const Step prompt(scheduler);
  scheduler.append(id, prompt_length);
  for (const int32_t token : counting(draft_length, prompt_length + 1)) {
    scheduler.propose(id, token);
  }
  return id;
}

TEST(Scheduler, AConfinedDraftKeepsToAShortStepAndToItsPage) {
  for (const auto& [prompt_length, read] : {std::pair{10, 16}, {60, 4}, {63, 1}, {64, 16}}) {
    Scheduler scheduler = with_pages(4);
    scheduler.confine_drafts();
    add_with_draft(scheduler, prompt_length, 20);
    EXPECT_EQ(Step(scheduler).plan.tokens, counting(read, prompt_length));
  }
}

TEST(Scheduler, AConfinedDraftIsNotReadOnceAnotherSequenceHasComeEvenIfThatWaits) {
  for (const auto& [pages, tokens] : {std::pair{2, 3}, {1, 1}}) {
    Scheduler scheduler = with_pages(pages);
    scheduler.confine_drafts();
    add_with_draft(scheduler, 10, 5);
    scheduler.add(counting(2, 500));
    const Step step(scheduler);
    EXPECT_EQ(step.plan.drafts, 0);
    EXPECT_EQ(std::ssize(step.plan.tokens), tokens);
  }
}

TEST(Scheduler, AReplyThatEndsOnADraftedTokenLeavesNoMoreToShareThanWithoutIt) {
  Scheduler scheduler = with_pages(4);
  const SequenceId id = add_with_draft(scheduler, 62, 1);
  EXPECT_EQ(Step(scheduler).plan.drafts, 1);
  scheduler.append(id, 63);
  scheduler.remove(id);
  scheduler.add(counting(70));
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(70));
}

TEST(Scheduler, ForgettingProgressReadsTheWholePromptAgain) {
  Scheduler scheduler = with_pages(2);
  const SequenceId id = scheduler.add(counting(70));
  const Step prompt(scheduler);
  scheduler.append(id, 9);
  const Step reply(scheduler);
  scheduler.forget_progress();
  EXPECT_EQ(Step(scheduler).plan.tokens, counting(70));
}

}  // namespace
}  // namespace shardlm
