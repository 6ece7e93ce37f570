#include "infer/memory_plan.h"

#include "support/input_error.h"

namespace shardlm {
namespace {

// Two ranks that together need 1,000 MiB of weights in bf16, 100 to work in, and 2 for each page.
int64_t pages_within(int64_t available_mib, KvDemand demand,
                     WeightFormat format = WeightFormat::bf16) {
  const auto needs_in = [&](WeightFormat weights) {
    const RankMemory rank{500 * mebibyte * code_bits(weights) / 16, 50 * mebibyte, mebibyte};
    return std::vector<RankMemory>(2, rank);
  };
  return fit_kv_pages(needs_in, {available_mib * mebibyte, "the test's limit"}, format, demand);
}

TEST(MemoryPlan, TakesNoMorePagesThanCouldBeUsed) {
  EXPECT_EQ(pages_within(9000, {.least_tokens = 64, .most_pages = 10}), 10);
}

TEST(MemoryPlan, ShrinksTheCacheToFitButNotBelowTheLongestSequence) {
  EXPECT_EQ(pages_within(1301, {.least_tokens = 64, .most_pages = 1000}), 90);
  EXPECT_EQ(pages_within(1301, {.least_tokens = 6400, .most_pages = 1000}), 100);
}

TEST(MemoryPlan, SaysWhatWouldFit) {
  EXPECT_THAT([] { pages_within(1300, {.least_tokens = 6401}); },
              refuses_with("Up to 6400 tokens"));
  EXPECT_THAT([] { pages_within(1060, {}); }, refuses_with("on fewer ranks"));
  EXPECT_THAT([] { pages_within(1200, {}, WeightFormat::f32); }, refuses_with("--weights bf16"));
  EXPECT_THAT([] { pages_within(700, {}, WeightFormat::f32); }, refuses_with("--weights q8"));
  EXPECT_THAT([] { pages_within(600, {}); }, refuses_with("--weights q4"));
  EXPECT_THAT([] { pages_within(190, {}); },
              refuses_with("171 million parameters would fit in q4"));
  EXPECT_THAT([] { pages_within(50, {}); }, refuses_with("the test's limit allows 50 MiB"));
}

}  // namespace
}  // namespace shardlm
