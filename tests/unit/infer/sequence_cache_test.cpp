// Which prefixes a model with recurrent or local layers can go on from.
#include <gmock/gmock.h>

#include "infer/schedule/scheduler.h"
#include "unit/infer/counting.h"

namespace shardlm {
namespace {

using Tokens = std::vector<int32_t>;

class SavedPrefixes : public testing::TestWithParam<CacheShape> {
 protected:
  static Scheduler serving(int64_t sequences, int64_t pages = 100,
                           int64_t prefixes = conversation_prefixes) {
    const CacheRange range = cache_range(
        GetParam(), {.most_pages = pages, .most_sequences = sequences, .saved_prefixes = prefixes},
        {});
    return {{}, {GetParam(), range.most, range.idle}};
  }

  // Returns the tokens of the step, if there was one.
  int64_t step() {
    StepPlan plan;
    std::vector<Prediction> predicted;
    scheduler.plan_step(plan, predicted);
    return std::ssize(plan.tokens);
  }

  int64_t read_all() {
    int64_t total = 0;
    while (const int64_t tokens = step()) {
      total += tokens;
    }
    return total;
  }

  // Returns how much of the prompt was cached.
  int64_t complete(const Tokens& prompt, const Tokens& reply = {}) {
    const SequenceId id = scheduler.add(prompt);
    read_all();
    for (const int32_t token : reply) {
      scheduler.append(id, token);
      step();
    }
    const int64_t reused = scheduler.sequence(id).reused.value_or(-1);
    scheduler.remove(id);
    return reused;
  }

  Scheduler scheduler = serving(1);
};

TEST_P(SavedPrefixes, APromptThatComesAgainIsReadFromItsLastPage) {
  for (const int32_t length : {65, 128, 130, 200, 1030}) {
    const Tokens prompt = counting(length, 10000 * length);
    EXPECT_EQ(complete(prompt, counting(300)), 0);
    EXPECT_EQ(complete(prompt), page_boundary(length - 1));
  }
}

TEST_P(SavedPrefixes, AChatGoesOnAfterItsReply) {
  Tokens chat = counting(700);
  for (int32_t turn = 1; turn <= 5; ++turn) {
    const int64_t expected = turn == 1 ? 0 : page_boundary(std::ssize(chat));
    chat = counting(30, 1000 * turn, chat);
    EXPECT_EQ(complete(chat, counting(500)), expected);
    chat = counting(500, 0, chat);
  }
}

TEST_P(SavedPrefixes, AChatGoesOnBeforeAReplyThatItsTemplateRewrites) {
  // The first prompt's last four tokens straddle the end of a page.
  Tokens chat = counting(548);
  for (int32_t turn = 1; turn <= 5; ++turn) {
    const int64_t expected = turn == 1 ? 0 : page_boundary(std::ssize(chat));
    chat = counting(90, 1000 * turn, chat);
    EXPECT_EQ(complete(counting(4, -10, chat), counting(2000, -5000)), expected);
  }
}

TEST_P(SavedPrefixes, ACommonStartIsSavedOnceASecondPromptShowsWhereItEnds) {
  const Tokens system = counting(1400);
  complete(counting(400, 10000, system));
  complete(counting(400, 20000, system));
  for (int32_t user = 3; user < 20; ++user) {
    EXPECT_EQ(complete(counting(400, 10000 * user, system), counting(100)), page_boundary(1400));
  }
}

TEST_P(SavedPrefixes, APromptThatDiffersFarFromItsEndReadsAboutAsMuchAgainAsIsNew) {
  constexpr int64_t length = 12000;
  for (const int64_t changed : {20, 100, 300, 700, 1500, 4000}) {
    scheduler = serving(1, 1000, 32);
    complete(counting(length), counting(100));
    const int64_t common = length - changed;
    const int64_t reused = complete(counting(changed, 100000, counting(common)));
    EXPECT_LE(common - reused, std::max<int64_t>(changed, 128) + page_tokens) << changed;
  }
}

TEST_P(SavedPrefixes, AnAgentOutlastsItsSideRequestsAndALongSubagent) {
  scheduler = serving(1, 4000, 32);
  const auto take_turn = [&](Tokens& chat, int32_t first) {
    const int64_t expected = page_boundary(std::ssize(chat));
    chat = counting(400, first, chat);
    const int64_t reused = complete(chat, counting(100));
    chat = counting(100, 0, chat);
    return expected - reused;
  };
  int32_t fresh = 0;
  Tokens agent = counting(15000);
  take_turn(agent, fresh += 100000);
  for (int turn = 0; turn < 6; ++turn) {
    for (int side = 0; side < 40; ++side) {
      complete(counting(600, fresh += 100000), counting(70));
    }
    EXPECT_EQ(take_turn(agent, fresh += 100000), 0) << turn;
  }
  Tokens subagent = counting(9000, fresh += 100000);
  take_turn(subagent, fresh += 100000);
  for (int turn = 0; turn < 30; ++turn) {
    EXPECT_EQ(take_turn(subagent, fresh += 100000), 0) << turn;
  }
  EXPECT_EQ(take_turn(agent, fresh += 100000), 0);
}

TEST_P(SavedPrefixes, AShortAgentOutlastsASubagentWhoseRepliesAreRewritten) {
  scheduler = serving(1, 4000, 32);
  for (int32_t round = 1; round <= 4; ++round) {
    const Tokens agent = counting(3200, 1000000 * round);
    complete(agent, counting(100));
    Tokens subagent = counting(3000, (1000000 * round) + 100000);
    for (int32_t turn = 1; turn <= 40; ++turn) {
      subagent = counting(150, 10000 * turn, subagent);
      complete(subagent, counting(100, -500));
    }
    EXPECT_GE(complete(counting(50, -100, agent)), page_boundary(3200 - 1)) << round;
  }
}

TEST_P(SavedPrefixes, LongPromptsThatAreOverDoNotCrowdOutAShortChat) {
  scheduler = serving(1, 4000, 32);
  for (int32_t user = 1; user <= 20; ++user) {
    complete(counting(10000, 100000 * user), counting(100));
  }
  Tokens chat = counting(200);
  for (int32_t turn = 1; turn <= 5; ++turn) {
    const int64_t expected = turn == 1 ? 0 : page_boundary(std::ssize(chat));
    chat = counting(30, 1000 * turn, chat);
    EXPECT_EQ(complete(chat, counting(100)), expected);
    chat = counting(100, 0, chat);
  }
}

TEST_P(SavedPrefixes, PromptsThatArriveTogetherReadTheirCommonStartOnce) {
  scheduler = serving(8);
  for (int32_t user = 1; user <= 8; ++user) {
    scheduler.add(counting(200, 10000 * user, counting(11 * page_tokens)));
  }
  EXPECT_EQ(read_all(), (11 * page_tokens) + (8 * 200));
}

TEST_P(SavedPrefixes, ARetryGoesOnFromTheLastChunkThatWasRead) {
  const SequenceId cancelled = scheduler.add(counting(3000));
  const int64_t read = step() + step();
  scheduler.remove(cancelled);
  EXPECT_EQ(complete(counting(3000)), read);
}

TEST_P(SavedPrefixes, ASequenceThatGaveUpItsRoomReadsAgainOnlyWhatWasTaken) {
  scheduler = serving(2, 5);
  const SequenceId older = scheduler.add(counting(64));
  const SequenceId younger = scheduler.add(counting(200, 500));
  read_all();
  scheduler.append(older, 1);
  scheduler.append(younger, 1);
  EXPECT_EQ(read_all(), 1);
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(older);
  EXPECT_EQ(read_all(), 201 - 192);
}

TEST_P(SavedPrefixes, NoneOutlivesASequenceThatWasNotFinite) {
  const SequenceId sound = scheduler.add(counting(1000));
  read_all();
  scheduler.distrust_unused_pages();
  EXPECT_EQ(complete(counting(600)), 0);
  scheduler.remove(sound);
  EXPECT_EQ(scheduler.cache().used(), CacheSize{});
}

TEST_P(SavedPrefixes, NeverKeepABatchFromRunningAtOnce) {
  const CacheSize size = cache_range(GetParam(), demand_of_batch(3, 640), {}).smallest();
  scheduler = {{}, {GetParam(), size, size}};
  complete(counting(600));
  for (int copy = 0; copy < 3; ++copy) {
    scheduler.add(counting(600));
  }
  EXPECT_EQ(read_all(), 3 * (600 - 576));
  EXPECT_EQ(scheduler.preemptions(), 0);
}

INSTANTIATE_TEST_SUITE_P(Shapes, SavedPrefixes,
                         testing::Values(CacheShape{.is_recurrent = true}, CacheShape{Window{100}},
                                         CacheShape{Window{100}, true}));

}  // namespace
}  // namespace shardlm
