#include <gmock/gmock.h>

#include <algorithm>

#include "measure/scaling/finding.h"

namespace shardlm {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;
using enum StrategyKind;

struct Timed {
  double tokens_per_s = 0;
  double communication = 0;
  double peak_mb = 1000;
  bool shares_cores = false;
  const char* processor = "avx2";
};

Cell timed(StrategyKind strategy, int ranks, const Timed& run) {
  return {strategy, ranks,
          Measurement{.step_s = 1,
                      .tokens_per_s = run.tokens_per_s,
                      .communication_share = run.communication,
                      .peak_rss_mb = std::vector(ranks, run.peak_mb),
                      .processor = run.processor,
                      .shares_cores = run.shares_cores}};
}

Cell failed(StrategyKind strategy, int ranks, const char* error) {
  return {strategy, ranks, std::nullopt, error};
}

struct Job {
  int rows = 64;
  bool is_weak = false;
  const char* device = "cpu";
};

// "LIMIT: the sentence"
std::string found_in(std::vector<Cell> cells, const Job& job = {}) {
  std::ranges::sort(cells, {}, &Cell::key);
  const std::string batch =
      std::to_string(job.rows) + (job.is_weak ? " rows for each rank" : " rows over all ranks");
  const ScalingResults results{
      .is_weak = job.is_weak, .job = {{"batch", batch}, {"device", job.device}}, .cells = cells};
  const ScalingFinding finding = finding_of(results);
  return std::string(name_of(finding.limit)) + ": " + finding.text;
}

TEST(ScalingFinding, NothingLimitsARunThatStillScales) {
  EXPECT_EQ(found_in({timed(ddp, 1, {100}), timed(ddp, 2, {195, 0.02}), timed(ddp, 4, {370, 0.05}),
                      timed(fsdp, 4, {300, 0.2, 400})}),
            "none: Use ddp on 4 ranks (370 tokens/s); nothing limits it yet: it is 1.90x as fast "
            "as on 2 ranks, and was not measured on more.");
}

TEST(ScalingFinding, ASmallStepInRanksIsJudgedByItsOwnIdeal) {
  EXPECT_EQ(found_in({timed(ddp, 15, {150}), timed(ddp, 16, {161})}),
            "none: Use ddp on 15 ranks (150 tokens/s); nothing limits it yet: on 16 ranks it is "
            "only 7% faster, in step with the ranks.");
  EXPECT_THAT(found_in({timed(ddp, 15, {150}), timed(ddp, 16, {161}), timed(ddp, 32, {150, 0.6})}),
              HasSubstr("communication limits it: on 32 ranks"));
  EXPECT_THAT(found_in({timed(ddp, 15, {150}), timed(ddp, 16, {150, 0.12})}),
              StartsWith("communication:"));
}

TEST(ScalingFinding, OneRankIsComparedWithTheStrategyThatDoesBestOnMore) {
  EXPECT_THAT(found_in({timed(ddp, 1, {100}), timed(ddp, 2, {108, 0.02}), timed(fsdp, 1, {101}),
                        timed(fsdp, 2, {50, 0.7})}),
              StartsWith("computation: Use ddp on 1 rank (100 tokens/s);"));
}

TEST(ScalingFinding, CommunicationLimitsARunThatSlowsOrGainsLittle) {
  EXPECT_EQ(found_in({timed(ddp, 1, {100}), timed(ddp, 2, {180, 0.1}), timed(ddp, 4, {162, 0.6})}),
            "communication: Use ddp on 2 ranks (180 tokens/s); communication limits it: on 4 "
            "ranks it is 10% slower, and spends 60% of a step exchanging or waiting.");
  EXPECT_EQ(found_in({timed(ddp, 1, {100}), timed(ddp, 2, {130, 0.33})}),
            "communication: Use ddp on 2 ranks (130 tokens/s); communication limits it: it is "
            "1.30x as fast as on 1 rank, and spends 33% of a step exchanging or waiting.");
}

TEST(ScalingFinding, CommunicationIsNotBlamedForSlowComputing) {
  EXPECT_EQ(found_in({timed(ddp, 1, {100}), timed(ddp, 2, {108, 0.1})}),
            "computation: Use ddp on 1 rank (100 tokens/s); each rank's own work limits it: on 2 "
            "ranks it is only 8% faster, and a rank computes 40% fewer tokens a second, its waits "
            "aside.");
}

TEST(ScalingFinding, SharedCoresExplainTheWaitsThatTheyCause) {
  EXPECT_EQ(found_in({timed(ddp, 2, {200}), timed(ddp, 4, {200, 0.5, 1000, true})}),
            "shared_cores: Use ddp on 2 ranks (200 tokens/s); shared cores limit it: on 4 ranks "
            "it is no faster, and has more threads than cores.");
}

TEST(ScalingFinding, SoDoesABatchThatDoesNotGoRound) {
  const std::vector idle{timed(ddp, 4, {400}), timed(ddp, 8, {390, 0.52})};
  EXPECT_THAT(found_in(idle, {.rows = 4}), StartsWith("batch: Use ddp on 4 ranks"));
  EXPECT_THAT(found_in(idle, {.rows = 4}), HasSubstr("has 4 rows to divide among 8 ranks"));
  EXPECT_THAT(found_in(idle, {.rows = 8}), StartsWith("communication:"));
  // The fullest rank has two rows either way.
  EXPECT_THAT(found_in({timed(ddp, 4, {400}), timed(ddp, 6, {395, 0.35})}, {.rows = 8}),
              StartsWith("batch:"));
  EXPECT_THAT(found_in({timed(ddp, 4, {400}), timed(ddp, 6, {395, 0.35})}, {.rows = 64}),
              StartsWith("communication:"));
  EXPECT_THAT(found_in({timed(ddp, 2, {200}), timed(ddp, 4, {390})}, {.rows = 4}),
              HasSubstr("but a batch of 4 rows has none for more ranks"));
}

TEST(ScalingFinding, AWeakStudyHasRowsForEveryRank) {
  const Job weak{.rows = 2, .is_weak = true};
  EXPECT_THAT(found_in({timed(ddp, 2, {200}), timed(ddp, 4, {390})}, weak),
              StartsWith("none: Use ddp on 4 ranks (390 tokens/s with 2 rows for each rank)"));
  EXPECT_THAT(found_in({timed(ddp, 4, {400}), timed(ddp, 8, {390, 0.52})}, weak),
              StartsWith("communication:"));
}

TEST(ScalingFinding, ALargerRunThatFailedIsBlamedOnMemoryOnlyIfItSaysSo) {
  const auto with = [](const char* error) {
    return found_in({timed(ddp, 1, {100}), timed(ddp, 2, {195}), failed(ddp, 4, error)});
  };
  for (const char* error : {"not enough memory to train: 4 ranks would need 9000 MiB",
                            "--device cuda: the GPU ran out of memory while allocating"}) {
    EXPECT_EQ(with(error),
              "memory: Use ddp on 2 ranks (195 tokens/s); memory limits it: the run on 4 ranks did "
              "not fit.");
  }
  EXPECT_EQ(with("rank 3 was killed or crashed. The kernel's log says so if memory ran out"),
            "failure: Use ddp on 2 ranks (195 tokens/s); whether more would help is not known, as "
            "the run on 4 ranks failed.");
}

TEST(ScalingFinding, OtherFailuresLimitNothing) {
  EXPECT_THAT(found_in({failed(ddp, 8, "out of memory"), failed(fsdp, 1, "out of memory"),
                        timed(fsdp, 2, {200}), failed(fsdp, 4, "lost"), timed(fsdp, 8, {700})}),
              StartsWith("none: Use fsdp on 8 ranks"));
}

TEST(ScalingFinding, ANearTieGoesToFewerRanks) {
  const auto with = [](double tokens_per_s) {
    return found_in({timed(fsdp, 2, {200}), timed(ddp, 4, {tokens_per_s, 0, 500})});
  };
  EXPECT_THAT(with(220), HasSubstr("Use fsdp on 2 ranks"));
  EXPECT_THAT(with(225), HasSubstr("Use ddp on 4 ranks"));
}

TEST(ScalingFinding, AndThenToClearlyLessMemory) {
  const auto with = [](const Timed& sharded, const Job& job = {}) {
    return found_in({timed(ddp, 2, {200}), timed(fsdp, 2, sharded)}, job);
  };
  EXPECT_THAT(with({192, 0, 600}),
              HasSubstr("Use fsdp on 2 ranks (192 tokens/s, within 5% of ddp in 40% less memory)"));
  EXPECT_THAT(with({188, 0, 600}), HasSubstr("Use ddp"));
  EXPECT_THAT(with({199, 0, 990}), HasSubstr("Use ddp"));
  // The host's memory says nothing of a GPU's.
  EXPECT_THAT(with({192, 0, 600}, {.device = "cuda"}), HasSubstr("Use ddp"));
}

TEST(ScalingFinding, TwoNearTiesDoNotAddUp) {
  EXPECT_THAT(found_in({timed(ddp, 2, {182}), timed(fsdp, 2, {175, 0, 500}), timed(ddp, 4, {200})}),
              HasSubstr("Use ddp on 2 ranks"));
}

TEST(ScalingFinding, OneRankCountShowsOnlyWhatItsRunShows) {
  EXPECT_EQ(found_in({timed(zero1, 1, {100})}),
            "unknown: Use zero1 on 1 rank (100 tokens/s); it ran on no other rank count, so what "
            "limits it is not known.");
  EXPECT_EQ(found_in({timed(ddp, 8, {100, 0.4})}),
            "communication: Use ddp on 8 ranks (100 tokens/s); communication limits it: it spends "
            "40% of a step exchanging or waiting.");
  EXPECT_THAT(found_in({timed(ddp, 8, {100, 0.55})}, {.rows = 4}), StartsWith("batch:"));
  EXPECT_THAT(found_in({timed(ddp, 8, {100, 0.1, 1000, true})}), StartsWith("shared_cores:"));
}

TEST(ScalingFinding, RunsOnUnlikeProcessorsExplainNothing) {
  for (const double tokens_per_s : {90, 300}) {
    const std::string found =
        found_in({timed(ddp, 1, {100}), timed(ddp, 2, {tokens_per_s, 0.1, 1000, false, "avx512"})});
    EXPECT_THAT(found, StartsWith("unknown:"));
    EXPECT_THAT(found, HasSubstr("ran on another processor"));
  }
}

TEST(ScalingFinding, WithNoMeasurementItRecommendsNothing) {
  const std::string nothing = "unknown: No run finished, so there is nothing to recommend.";
  EXPECT_EQ(found_in({}), nothing);
  EXPECT_EQ(found_in({failed(ddp, 1, "out of memory")}), nothing);
}

}  // namespace
}  // namespace shardlm
