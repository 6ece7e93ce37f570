// Drafts change no token and no log-probability, whatever drafts, and however the work is cut.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>

#include "comm/mpi/mpi_communicator.h"
#include "device/cpu/cpu_device.h"
#include "infer/generator.h"
#include "infer/speculate/assistant_drafter.h"
#include "infer/speculate/draft_model.h"
#include "infer/speculate/head_drafter.h"
#include "infer/speculate/speculator.h"
#include "model/families/family.h"
#include "support/large_parameters.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

constexpr int32_t ids = 24;

struct Family {
  const char* name;
  const char* keys;
};

constexpr std::array families{
    Family{"attention", R"("model_type": "llama")"},
    Family{"windows",
           R"("model_type": "gemma3_text", "sliding_window": 23, "sliding_window_pattern": 2)"},
    Family{"recurrent_layers_and_experts", R"("model_type": "qwen3_5_moe_text",
        "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 3,
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16)"}};

// With its prediction head, if the family has one.
ModelSpec spec_of(const Family& family, bool with_head) {
  const TempDir folder;
  folder.write("config.json", std::string("{") + family.keys + R"(, "vocab_size": 24,
      "max_position_embeddings": 256, "hidden_size": 48, "intermediate_size": 40, "head_dim": 16,
      "num_hidden_layers": 3, "num_attention_heads": 3, "num_key_value_heads": 1})");
  const ModelSpec spec = read_model_spec(folder.path());
  return with_head ? add_prediction_head(folder.path(), spec) : spec;
}

// They start alike, and their replies cross the end of a page.
std::vector<Request> random_requests(std::mt19937& random) {
  const std::vector<Sampling> samplings{
      {},
      {.temperature = 1},
      {.temperature = 0.8F, .top_k = 5, .top_p = 0.9F},
      {.temperature = 0.5F, .repetition_penalty = 1.2F, .frequency_penalty = 0.1F},
      {.presence_penalty = 0.5F, .logit_bias = {{3, 1}}}};
  std::vector<Request> requests;
  for (const Sampling& sampling : samplings) {
    Request& request = requests.emplace_back(Request{.sampling = sampling, .max_tokens = 34});
    request.sampling.seed = random();
    request.prompt.resize(random() % 2 == 0 ? 40 : 100, 1);
    for (int64_t left = random() % 20; left > 0; --left) {
      request.prompt.push_back(static_cast<int32_t>(random() % ids));
    }
    request.top_logprobs = random() % 3;
    request.scores_prompt = random() % 4 == 0;
    if (random() % 3 == 0) request.eos_ids = {static_cast<int32_t>(random() % ids)};
  }
  return requests;
}

struct Outcome {
  // Of each prompt that is scored, and then of its reply.
  std::vector<std::vector<ScoredToken>> tokens;
  int64_t drafted = 0;
  int64_t accepted = 0;
};

Outcome complete(TpDecoder& decoder, Speculator* speculator, std::span<const Request> requests) {
  Outcome outcome{std::vector<std::vector<ScoredToken>>(requests.size())};
  const Listener listener{
      .on_prompt = [&](size_t index, auto scored) { outcome.tokens[index] = std::move(scored); },
      .on_token = [&](size_t index, const ScoredToken& token,
                      std::string_view) { outcome.tokens[index].push_back(token); },
      .on_finish =
          [&](size_t, const Completion& done) {
            outcome.drafted += done.drafted;
            outcome.accepted += done.accepted;
          }};
  Generator(decoder, std::nullopt, speculator).generate(requests, listener);
  return outcome;
}

class Speculation : public testing::TestWithParam<Family> {
 protected:
  using NetworkFor = std::function<std::unique_ptr<DraftNetwork>(TpDecoder&)>;

  void expect_same_replies(const NetworkFor& network_for, bool with_head = false) {
    Outcome all;
    // Replies follow the processor's rounding, so few cases might hold too few right guesses.
    for (int round = 1; round <= std::max(4, world_->size()); ++round) {
      const int stages = 1 + ((round - 1) % world_->size());
      for (const bool is_cramped : {false, true}) {
        const int seed = (10 * world_->size()) + (2 * round) + (is_cramped ? 1 : 0);
        SCOPED_TRACE(seed);
        std::mt19937 random(seed);
        const Outcome outcome = compare(network_for, with_head, stages, is_cramped, random);
        all.drafted += outcome.drafted;
        all.accepted += outcome.accepted;
      }
    }
    if (world_->rank() != 0) return;
    EXPECT_GT(all.accepted, 10);
    EXPECT_GT(all.drafted - all.accepted, 10);
  }

  const LargeParameters weights;

 private:
  Outcome compare(const NetworkFor& network_for, bool with_head, int stages, bool is_cramped,
                  std::mt19937& random) {
    const std::vector<Request> requests = random_requests(random);
    const WeightFormat format = model_formats.at(random() % model_formats.size());
    DecoderSettings cut{.format = format,
                        .shares = std::vector(world_->size(), 1.0),
                        .limits = {.spare_rows = max_draft_tokens},
                        .kv = {.most_pages = is_cramped ? 4 : 30, .saved_prefixes = 4},
                        .stages = stages};
    if (is_cramped) cut.limits = {.tokens = 37, .sequences = 3, .spare_rows = 6};
    TpDecoder decoder(*device_, *world_, spec_of(GetParam(), with_head), weights, cut);

    Outcome outcome;
    decoder.lead([&] {
      TpDecoder plain(*device_, *alone_, spec_of(GetParam(), false), weights,
                      {.format = format, .kv = {.most_pages = 30}});
      const Outcome expected = complete(plain, nullptr, requests);
      Speculator speculator(decoder, network_for(decoder), 2 + (random() % 9));
      // The second time, there are prefixes in the cache and replies to look up.
      for (int time = 0; time < 2; ++time) {
        const Outcome latest = complete(decoder, &speculator, requests);
        EXPECT_TRUE(latest.tokens == expected.tokens);
        if (time == 0) outcome = latest;
      }
      EXPECT_EQ(decoder.scheduler().cache().used(), CacheSize{});
    });
    return outcome;
  }

  std::unique_ptr<Communicator> world_ = mpi_communicator(MPI_COMM_WORLD);
  std::unique_ptr<Communicator> alone_ = single_communicator();
  std::unique_ptr<Device> device_ = open_cpu_device({});
};

TEST_P(Speculation, LookupChangesNothing) {
  expect_same_replies([](TpDecoder&) { return nullptr; });
}

TEST_P(Speculation, ADraftModelChangesNothing) {
  expect_same_replies([&](TpDecoder& target) {
    return std::make_unique<DraftModel>(
        target, target.spec(), weights,
        DecoderSettings{.format = WeightFormat::q4, .kv = target.settings().kv});
  });
}

TEST_P(Speculation, APredictionHeadChangesNothing) {
  const bool has_head = spec_of(GetParam(), true).prediction_head.has_value();
  EXPECT_EQ(has_head, std::string(GetParam().keys).find("qwen3_5") != std::string::npos);
  if (!has_head) return;
  expect_same_replies([](TpDecoder& decoder) { return std::make_unique<HeadDrafter>(decoder); },
                      /*with_head=*/true);
}

// A drafter that went wrong on some ranks would only be slower, so this looks at its logits.
class RecordedAssistant final : public DraftNetwork {
 public:
  RecordedAssistant(TpDecoder& decoder, std::vector<float>& log_sums)
      : inner_(decoder), log_sums_(log_sums) {}

  Answer start(const StepRecord& step, std::span<const DraftQuery> queries,
               int64_t candidates) override {
    return record(inner_.start(step, queries, candidates));
  }
  Answer extend(std::span<const DraftQuery> queries, int64_t candidates) override {
    return record(inner_.extend(queries, candidates));
  }
  void forget(SequenceId sequence) override { inner_.forget(sequence); }

 private:
  Answer record(Answer answer) {
    for (const Forecast& forecast : answer.forecasts) {
      EXPECT_FALSE(forecast.best.empty());
      log_sums_.push_back(forecast.log_sum);
    }
    return answer;
  }

  AssistantDrafter inner_;
  std::vector<float>& log_sums_;
};

TEST(Assistant, HasTheSameBitsOnAnyRanks) {
  const std::string common = R"("model_type": "gemma4_text", "vocab_size": 24, "head_dim": 16,
      "global_head_dim": 32, "intermediate_size": 40, "num_key_value_heads": 2,
      "num_hidden_layers": 2, "sliding_window": 23, "hidden_size_per_layer_input": 0)";
  const TempDir model;
  model.write("config.json", "{" + common + R"(, "hidden_size": 48, "num_attention_heads": 6})");
  const TempDir assistant;
  assistant.write(
      "config.json",
      R"({"model_type": "gemma4_assistant", "backbone_hidden_size": 48, "text_config": {)" +
          common + R"(, "hidden_size": 32, "num_attention_heads": 2}})");
  const ModelSpec spec = add_assistant(assistant.path(), read_model_spec(model.path()));
  const auto device = open_cpu_device({});
  const auto log_sums_on = [&](Communicator& ranks) {
    TpDecoder decoder(*device, ranks, spec, LargeParameters(),
                      {.shares = std::vector(ranks.size(), 1.0),
                       .limits = {.spare_rows = max_draft_tokens},
                       .kv = {.most_pages = 30}});
    std::vector<float> log_sums;
    decoder.lead([&] {
      std::mt19937 random(1);
      Speculator speculator(decoder, std::make_unique<RecordedAssistant>(decoder, log_sums), 3);
      complete(decoder, &speculator, random_requests(random));
    });
    return log_sums;
  };
  const auto world = mpi_communicator(MPI_COMM_WORLD);
  const std::vector<float> found = log_sums_on(*world);
  if (world->rank() != 0) return;
  EXPECT_GT(found.size(), 100);
  EXPECT_EQ(found, log_sums_on(*single_communicator()));
}

INSTANTIATE_TEST_SUITE_P(Mpi, Speculation, testing::ValuesIn(families),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace shardlm
