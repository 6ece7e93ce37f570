#include "infer/speed/speed_estimate.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <limits>

#include "model/families/family.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

constexpr double endless = std::numeric_limits<double>::infinity();
constexpr HostRates instant_host{endless, endless, endless, endless};
constexpr HostRates real_host{200e9, 25e9, 2e9, 50e9};
constexpr LinkSpeed instant_link{0, endless};

constexpr double layers = 16;
constexpr double hidden = 2048;
constexpr double mlp = 8192;
constexpr double layer_weights = hidden * ((2 * hidden) + (2 * 512) + (3 * mlp));
constexpr double head_weights = hidden * 128'256;

// Of the Llama-3.2-1B shape in bf16.
SpeedEstimate estimate(const Cluster& cluster, int64_t prompt_tokens = 512) {
  static const ModelSpec spec = [] {
    const TempDir folder;
    folder.write("config.json", R"({"model_type": "llama", "vocab_size": 128256,
        "max_position_embeddings": 8192, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8})");
    return read_model_spec(folder.path());
  }();
  return estimate_speed(spec, WeightFormat::bf16, cluster, prompt_tokens);
}

TEST(SpeedEstimate, ATokenReadsEveryWeightAndTheCacheOnce) {
  const HostRates memory_alone{endless, 1e9, endless, endless};
  const double bytes = 2 * ((layers * layer_weights) + head_weights + (layers * 2 * 512 * 513));
  EXPECT_NEAR(estimate({1, 1, memory_alone, instant_link}).generate_tokens_per_s, 1e9 / bytes,
              1e-6);
  EXPECT_NEAR(estimate({4, 4, memory_alone, instant_link}).generate_tokens_per_s, 1e9 / bytes,
              1e-6);
  EXPECT_NEAR(estimate({4, 1, memory_alone, instant_link}).generate_tokens_per_s, 4e9 / bytes,
              0.01);
}

TEST(SpeedEstimate, ATokenReadsItsStateAndOnlyTheExpertsThatItChooses) {
  const TempDir folder;
  folder.write("config.json", R"({"model_type": "qwen3_5_moe_text", "num_hidden_layers": 1,
      "vocab_size": 16})");
  const HostRates memory_alone{endless, 1e9, endless, endless};
  const SpeedEstimate estimate = estimate_speed(read_model_spec(folder.path()), WeightFormat::bf16,
                                                {1, 1, memory_alone, instant_link}, 512);
  const double mixer = 2 * hidden * (8192 + 4096 + 4096);
  const double state = 2 * 4 * ((32 * 128 * 128) + (3 * 8192));
  const double experts = 2 * hidden * (257 + (9 * 3 * 512));
  EXPECT_NEAR(estimate.generate_tokens_per_s * (mixer + state + experts) / 1e9, 1, 0.005);
}

TEST(SpeedEstimate, APromptSkipsTheLastMlp) {
  const HostRates products_alone{1e12, endless, endless, endless};
  const double products = (layers * layer_weights) - (3 * hidden * mlp);
  EXPECT_NEAR(estimate({1, 1, products_alone, instant_link}).prompt_tokens_per_s, 1e12 / products,
              3);
}

TEST(SpeedEstimate, RowsWaitForEachGatherAndStagesForEachHop) {
  const LinkSpeed delayed{1, endless};
  const double collectives = (4 * layers) + 2 + 3;
  EXPECT_DOUBLE_EQ(estimate({2, 1, instant_host, delayed}).generate_tokens_per_s, 1 / collectives);
  EXPECT_DOUBLE_EQ(estimate({8, 1, instant_host, delayed}).generate_tokens_per_s,
                   1 / (3 * collectives));
  EXPECT_DOUBLE_EQ(estimate({8, 8, instant_host, delayed}).generate_tokens_per_s, 1.0 / 8);
}

TEST(SpeedEstimate, EachOfTwoHostsReceivesHalfOfWhatIsGathered) {
  const double bytes = (layers * ((hidden * (2 + 4 + 4)) + (mlp * 2)) / 2) + (hidden * 4);
  EXPECT_DOUBLE_EQ(estimate({2, 1, instant_host, {0, 1}}).generate_tokens_per_s, 1 / bytes);
}

TEST(SpeedEstimate, APipelineIdlesForOneChunkOfEachLaterStage) {
  const HostRates products_alone{1e12, endless, endless, endless};
  const auto gain = [&](int64_t tokens) {
    return estimate({2, 2, products_alone, instant_link}, tokens).prompt_tokens_per_s /
           estimate({1, 1, products_alone, instant_link}, tokens).prompt_tokens_per_s;
  };
  EXPECT_NEAR(gain(64), 1, 1e-9);
  EXPECT_NEAR(gain(4096), 2 * 8.0 / 9, 0.08);
}

RC_GTEST_PROP(SpeedEstimate, AWorseLinkNeverHelpsAndHostsGainAtMostTheirNumber, ()) {
  const int hosts = *rc::gen::inRange(1, 40);
  const int stages = *rc::gen::inRange(1, hosts + 1);
  const int64_t tokens = *rc::gen::inRange(1, 3000);
  const SpeedEstimate alone = estimate({1, 1, real_host, instant_link}, tokens);
  const SpeedEstimate fast = estimate({hosts, stages, real_host, {1e-5, 1e9}}, tokens);
  for (const LinkSpeed worse : {LinkSpeed{1e-3, 1e9}, LinkSpeed{1e-5, 1e8}}) {
    const SpeedEstimate slow = estimate({hosts, stages, real_host, worse}, tokens);
    RC_ASSERT(0 < slow.prompt_tokens_per_s);
    RC_ASSERT(slow.prompt_tokens_per_s <= fast.prompt_tokens_per_s);
    RC_ASSERT(slow.generate_tokens_per_s <= fast.generate_tokens_per_s);
  }
  RC_ASSERT(fast.prompt_tokens_per_s <= hosts * alone.prompt_tokens_per_s);
  RC_ASSERT(fast.generate_tokens_per_s <= hosts * alone.generate_tokens_per_s);
}

}  // namespace
}  // namespace shardlm
