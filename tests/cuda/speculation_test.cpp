// On the CUDA kernels, whose rounding follows the batch, drafts change no bit of any reply.
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "comm/profile.h"
#include "comm/profiled.h"
#include "cuda/deferred_device.h"
#include "cuda/host_stream.h"
#include "device/cpu/cpu_device.h"
#include "infer/generator.h"
#include "infer/speculate/draft_model.h"
#include "infer/speculate/head_drafter.h"
#include "infer/speculate/speculator.h"
#include "model/families/family.h"
#include "support/large_parameters.h"
#include "support/temp_dir.h"

namespace shardlm::test {
namespace {

constexpr const char* drafted_llama = R"("model_type": "llama", "num_hidden_layers": 1)";
constexpr const char* drafted_gemma = R"("model_type": "gemma3_text", "num_hidden_layers": 2,
    "sliding_window": 23, "sliding_window_pattern": 2)";
constexpr const char* drafted_qwen = R"("model_type": "qwen3_5_moe_text", "num_hidden_layers": 2,
    "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_experts": 3,
    "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16)";

ModelSpec drafted_spec(const std::string& keys, bool with_head = false) {
  const TempDir folder;
  folder.write("config.json", "{" + keys + R"(, "vocab_size": 16, "max_position_embeddings": 128,
      "hidden_size": 32, "intermediate_size": 16, "head_dim": 16, "num_attention_heads": 2,
      "num_key_value_heads": 1})");
  ModelSpec spec = read_model_spec(folder.path());
  const ModelSpec headed = add_prediction_head(folder.path(), spec);
  spec.rounds_as_with_head = headed.prediction_head.has_value();
  return with_head ? headed : spec;
}

struct DraftedReplies {
  std::vector<ScoredToken> tokens;
  std::vector<int64_t> cached_tokens;
  int64_t drafted = 0;
  int64_t accepted = 0;
};

class Drafts : public testing::Test {
 protected:
  using NetworkFor = std::function<std::unique_ptr<DraftNetwork>(TpDecoder&)>;

  static std::unique_ptr<DraftNetwork> lookup_alone(TpDecoder& /*target*/) { return nullptr; }

  static std::unique_ptr<DraftNetwork> own_head(TpDecoder& target) {
    return std::make_unique<HeadDrafter>(target);
  }

  static std::unique_ptr<DraftNetwork> rounded_copy(TpDecoder& target) {
    return std::make_unique<DraftModel>(
        target, target.spec(), LargeParameters(),
        DecoderSettings{.format = WeightFormat::q4, .kv = target.settings().kv});
  }

  static DraftedReplies expect_same_replies(Device& device, const std::string& keys,
                                            WeightFormat format, const NetworkFor& network_for,
                                            bool with_head = false) {
    SCOPED_TRACE(keys + ", " + std::string(name_of(format)));
    const DraftedReplies plain = reply(device, drafted_spec(keys), format, nullptr);
    DraftedReplies drafted = reply(device, drafted_spec(keys, with_head), format, network_for);
    EXPECT_TRUE(drafted.tokens == plain.tokens);
    EXPECT_EQ(drafted.cached_tokens, plain.cached_tokens);
    EXPECT_GT(drafted.accepted, 4);
    EXPECT_GT(drafted.drafted, drafted.accepted);
    return drafted;
  }

 private:
  // Two replies share their steps, and the longer goes on alone into a new page. It is then asked
  // for again, so that lookup knows it, and a copy of its first page is in the cache.
  static DraftedReplies reply(Device& device, const ModelSpec& spec, WeightFormat format,
                              const NetworkFor& network_for) {
    std::array<Request, 2> requests{
        Request{.sampling = {.temperature = 1, .seed = 1}, .max_tokens = 24, .top_logprobs = 2},
        Request{.prompt = {1, 2, 1, 2, 1}, .max_tokens = 5}};
    for (int32_t index = 0; index < 46; ++index) {
      requests[0].prompt.push_back(index * index % 13);
    }
    const auto communicator = single_communicator();
    TpDecoder decoder(device, *communicator, spec, LargeParameters(),
                      {.format = format,
                       .limits = {.tokens = 64, .sequences = 2, .spare_rows = max_draft_tokens},
                       .kv = {.most_pages = 4, .saved_prefixes = 2}});
    std::optional<Speculator> speculator;
    if (network_for) {
      std::unique_ptr<DraftNetwork> network = network_for(decoder);
      // A network's every token takes a step.
      const int64_t length = network ? 3 : max_draft_tokens;
      speculator.emplace(decoder, std::move(network), length);
    }

    DraftedReplies replies;
    const Listener listener{.on_token = [&](size_t, const ScoredToken& token,
                                            std::string_view) { replies.tokens.push_back(token); },
                            .on_finish =
                                [&](size_t, const Completion& done) {
                                  replies.cached_tokens.push_back(done.cached_tokens);
                                  replies.drafted += done.drafted;
                                  replies.accepted += done.accepted;
                                }};
    Generator generator(decoder, std::nullopt, speculator ? &*speculator : nullptr);
    generator.generate(requests, listener);
    generator.generate(std::span(requests).first(1), listener);
    return replies;
  }
};

TEST_F(Drafts, FromLookupChangeNoBit) {
  const auto gpu = open_stand_in_gpu();
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::bf16, WeightFormat::q4}) {
    expect_same_replies(*gpu, drafted_llama, format, lookup_alone);
  }
  expect_same_replies(*gpu, drafted_gemma, WeightFormat::bf16, lookup_alone);
}

TEST_F(Drafts, FromADraftModelChangeNoBit) {
  expect_same_replies(*open_stand_in_gpu(), drafted_llama, WeightFormat::bf16, rounded_copy);
}

TEST_F(Drafts, FromAPredictionHeadChangeNoBit) {
  expect_same_replies(*open_stand_in_gpu(), drafted_qwen, WeightFormat::bf16, own_head,
                      /*with_head=*/true);
}

// A wrong replay of a network's step would show only in the guesses.
TEST_F(Drafts, AreTheSameOnAQueueThatRunsNothingUntilSynced) {
  int64_t repeats = 0;
  const auto late = deferred(open_cpu_device({}), repeats);
  Profile profile(0);
  const auto never_replaying = profiled(*late, profile);
  for (const bool with_head : {false, true}) {
    const auto counts_on = [&](Device& device) {
      const DraftedReplies replies =
          expect_same_replies(device, with_head ? drafted_qwen : drafted_llama, WeightFormat::f32,
                              with_head ? own_head : rounded_copy, with_head);
      return std::pair(replies.drafted, replies.accepted);
    };
    EXPECT_EQ(counts_on(*late), counts_on(*never_replaying));
  }
  EXPECT_GT(repeats, 0);
}

}  // namespace
}  // namespace shardlm::test
