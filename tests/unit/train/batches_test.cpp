#include "train/data/batches.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <numeric>

namespace shardlm {
namespace {

using testing::ElementsAre;

std::vector<RowSummary> rows_of(const std::vector<int32_t>& lengths) {
  std::vector<RowSummary> rows;
  rows.reserve(lengths.size());
  for (const int32_t length : lengths)
    rows.push_back({.tokens = length, .targets = std::max(1, length - 1)});
  return rows;
}

std::vector<Example> batch_of(const std::vector<int32_t>& lengths) {
  return BatchOrder(rows_of(lengths), {.batch_size = 1000, .shuffle = false}, 100).batch(0);
}

std::vector<int64_t> rows_in(const std::vector<Example>& examples) {
  std::vector<int64_t> rows;
  for (const Example& example : examples) {
    for (int64_t row = example.rows.begin; row < example.rows.end; ++row)
      rows.push_back(row);
  }
  return rows;
}

int64_t tokens_in(const std::vector<Example>& examples) {
  return std::transform_reduce(examples.begin(), examples.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&Example::tokens));
}

bool holds_each_row_once(std::vector<int64_t> rows, size_t count) {
  std::vector<int64_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  std::ranges::sort(rows);
  return rows == all;
}

std::vector<int32_t> any_lengths() {
  return *rc::gen::nonEmpty(rc::gen::container<std::vector<int32_t>>(rc::gen::inRange(1, 101)));
}

TEST(BatchOrder, KeepsAShortLastBatchAndThenStartsAgain) {
  BatchOrder order(rows_of({3, 9, 4, 1, 5}), {.batch_size = 2, .shuffle = false}, 10);
  EXPECT_EQ(order.steps_per_epoch(), 3);
  EXPECT_EQ(order.longest_example(), 9);
  EXPECT_THAT(rows_in(order.batch(1)), ElementsAre(2, 3));
  EXPECT_THAT(rows_in(order.batch(2)), ElementsAre(4));
  EXPECT_THAT(rows_in(order.batch(3)), ElementsAre(0, 1));
}

TEST(BatchOrder, PacksNeighboursUntilTheNextDoesNotFit) {
  BatchOrder order(rows_of({4, 6, 7, 4, 2, 3, 10}), {.shuffle = false, .pack = true}, 10);
  const std::vector<Example> packs = order.batch(0);
  ASSERT_EQ(packs.size(), 4);
  EXPECT_EQ(packs[0].rows, (Range{0, 2}));
  EXPECT_EQ(packs[2].rows, (Range{3, 6}));
  EXPECT_EQ(packs[2].tokens, 9);
  EXPECT_EQ(packs[2].targets, 6);
}

TEST(BatchOrder, LeavesOutRowsWithoutTargets) {
  std::vector<RowSummary> rows = rows_of({9, 3, 9, 4, 9});
  rows[0].targets = rows[2].targets = rows[4].targets = 0;
  BatchOrder order(rows, {.batch_size = 1, .shuffle = false}, 10);
  EXPECT_EQ(order.steps_per_epoch(), 2);
  EXPECT_THAT(rows_in(order.batch(1)), ElementsAre(3));

  const std::vector<Example> packs = BatchOrder(rows, {.pack = true}, 10).batch(0);
  ASSERT_EQ(packs.size(), 1);
  EXPECT_EQ(packs[0].rows, (Range{1, 4}));
  EXPECT_EQ(packs[0].tokens, 7);
}

// A checkpoint holds only a step's number, so any change here would derail resumed runs.
TEST(BatchOrder, ShufflesAsItAlwaysHas) {
  const std::vector<RowSummary> rows(8, {.tokens = 2, .targets = 1});
  BatchOrder order(rows, {.seed = 42}, 10);
  EXPECT_THAT(rows_in(order.batch(0)), ElementsAre(7, 6, 3, 5, 2, 4, 1, 0));
  EXPECT_THAT(rows_in(order.batch(1)), ElementsAre(2, 1, 4, 3, 0, 5, 6, 7));
  EXPECT_NE(rows_in(BatchOrder(rows, {.seed = 42 + (uint64_t{1} << 32U)}, 10).batch(0)),
            rows_in(order.batch(0)));
}

RC_GTEST_PROP(BatchOrder, GivesEachRowOnceAnEpochWhereverItStarts, (uint64_t seed, bool pack)) {
  const std::vector<RowSummary> rows = rows_of(any_lengths());
  const BatchSettings settings{.batch_size = *rc::gen::inRange(1, 9), .seed = seed, .pack = pack};
  BatchOrder order(rows, settings, 100);
  RC_ASSERT(order.longest_example() <= 100);
  for (int64_t epoch = 0, step = 0; epoch < 2; ++epoch) {
    std::vector<int64_t> seen;
    for (int64_t count = 0; count < order.steps_per_epoch(); ++count, ++step) {
      const std::vector<int64_t> batch = rows_in(order.batch(step));
      RC_ASSERT(batch == rows_in(BatchOrder(rows, settings, 100).batch(step)));
      seen.insert(seen.end(), batch.begin(), batch.end());
    }
    RC_ASSERT(holds_each_row_once(seen, rows.size()));
  }
}

TEST(DealBatch, GivesARankWithNoRowsAnEmptyMicroBatch) {
  const std::vector<double> shares{1, 1, 1};
  EXPECT_THAT(deal_batch(batch_of({7}), shares, 0, {}), ElementsAre(testing::SizeIs(1)));
  EXPECT_THAT(deal_batch(batch_of({7}), shares, 2, {}), ElementsAre(testing::IsEmpty()));
}

TEST(DealBatch, BalancesTokensRatherThanRows) {
  const std::vector<double> shares{1, 2};
  const auto parts =
      deal_batch(batch_of({10, 10, 60, 10}), shares, 0, {.examples = 9, .tokens = 99});
  ASSERT_EQ(parts.size(), 1);
  EXPECT_THAT(rows_in(parts[0]), ElementsAre(0, 1, 3));
}

RC_GTEST_PROP(DealBatch, DealsEachRowOnceWithinTheLimitsAndInProportion, ()) {
  const std::vector<Example> batch = batch_of(any_lengths());
  const auto shares = *rc::gen::container<std::vector<double>>(
      *rc::gen::inRange<size_t>(1, 7), rc::gen::cast<double>(rc::gen::inRange(1, 4)));
  const MicroBatchLimits limits{.examples = *rc::gen::inRange(1, 9),
                                .tokens = *rc::gen::inRange(1, 400)};
  const double tokens_per_share =
      static_cast<double>(tokens_in(batch)) / std::reduce(shares.begin(), shares.end());
  const size_t count = deal_batch(batch, shares, 0, limits).size();

  std::vector<Example> all;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    const std::vector<MicroBatch> parts = deal_batch(batch, shares, rank, limits);
    RC_ASSERT(parts.size() == count);
    int64_t tokens = 0;
    for (const MicroBatch& part : parts) {
      RC_ASSERT(std::ssize(part) <= limits.examples);
      RC_ASSERT(part.size() == 1U || tokens_in(part) <= limits.tokens);
      tokens += tokens_in(part);
      all.insert(all.end(), part.begin(), part.end());
    }
    // No rank finishes later than the ideal by more than the longest row.
    RC_ASSERT(static_cast<double>(tokens) / shares[rank] <= tokens_per_share + 100);
  }
  RC_ASSERT(holds_each_row_once(rows_in(all), batch.size()));
}

}  // namespace
}  // namespace shardlm
