#include "infer/memory_plan.h"

#include "support/input_error.h"

namespace shardlm {
namespace {

// Two ranks that together need 1,000 MiB of weights in bf16, 100 to work in, and 2 for each page.
int64_t pages_within(int64_t available_mib, KvDemand demand,
                     WeightFormat format = WeightFormat::bf16) {
  const auto needs_in = [&](WeightFormat weights) {
    const RankMemory rank{500 * mebibyte * code_bits(weights) / 16, 50 * mebibyte, {mebibyte}};
    return std::vector<RankMemory>(2, rank);
  };
  return fit_cache(needs_in, {available_mib * mebibyte, "the test's limit"}, format,
                   cache_range({}, demand, {}))
      .pages;
}

TEST(MemoryPlan, TakesNoMorePagesThanCouldBeUsed) {
  EXPECT_EQ(pages_within(9000, {.least_tokens = 64, .most_pages = 10}), 10);
}

TEST(MemoryPlan, ShrinksTheCacheToFitButNotBelowTheLongestSequence) {
  EXPECT_EQ(pages_within(1301, {.least_tokens = 64, .most_pages = 1000}), 90);
  EXPECT_EQ(pages_within(1301, {.least_tokens = 6400, .most_pages = 1000}), 100);
}

constexpr CacheShape hybrid{Window{128}, true};
constexpr CacheCost cost{.page_bytes = 1, .window_page_bytes = 5, .state_bytes = 20};

CacheSize hybrid_within(int64_t bytes, const KvDemand& demand) {
  return largest_cache(cost, cache_range(hybrid, demand, {}), bytes);
}

TEST(MemoryPlan, OneSequenceTakesOneStateAndOneWindowWithAChunk) {
  EXPECT_EQ(hybrid_within(1'000'000, {.most_pages = 1000, .most_sequences = 1}),
            (CacheSize{1000, 3 + 8, 1}));
  EXPECT_EQ(hybrid_within(1'000'000, demand_of_batch(4, 6400)), (CacheSize{400, 12 + 8, 4}));
  EXPECT_EQ(hybrid_within(1'000'000, demand_of_batch(1, 100)), (CacheSize{2, 2, 1}));
}

TEST(MemoryPlan, SharesTooLittleMemoryAmongPagesWindowsAndStates) {
  const KvDemand demand{.most_pages = 10'000, .saved_prefixes = 32};
  EXPECT_EQ(hybrid_within(3000, demand), (CacheSize{1000, 200, 50}));
  for (int64_t bytes = 26; bytes < 15'000; bytes += 7) {
    const CacheSize size = hybrid_within(bytes, demand);
    ASSERT_LE(cost.bytes(size), bytes);
    ASSERT_GE(size.window_pages, std::min<int64_t>(size.pages, 3 + 8));
    ASSERT_GE(size.states, 1);
  }
}

TEST(MemoryPlan, SaysWhatWouldFit) {
  EXPECT_THAT([] { pages_within(1300, {.least_tokens = 6401}); },
              refuses_with("Up to 6400 tokens"));
  EXPECT_THAT([] { pages_within(1060, {}); }, refuses_with("on fewer ranks"));
  EXPECT_THAT([] { pages_within(1200, {}, WeightFormat::f32); }, refuses_with("--weights bf16"));
  EXPECT_THAT([] { pages_within(700, {}, WeightFormat::f32); }, refuses_with("--weights q8"));
  EXPECT_THAT([] { pages_within(600, {}); }, refuses_with("--weights q6"));
  EXPECT_THAT([] { pages_within(450, {}); }, refuses_with("--weights q4"));
  EXPECT_THAT([] { pages_within(190, {}); },
              refuses_with("171 million parameters would fit in q4"));
  EXPECT_THAT([] { pages_within(50, {}); }, refuses_with("the test's limit allows 50 MiB"));
}

}  // namespace
}  // namespace shardlm
