// Inference and training with experts, recurrent layers and gated attention on the CUDA kernels,
// against the plain CPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "cuda/deferred_device.h"
#include "cuda/host_stream.h"
#include "device/cpu/cpu_device.h"
#include "infer/generator.h"
#include "model/families/family.h"
#include "support/temp_dir.h"
#include "train/trainer.h"

namespace shardlm::test {
namespace {

constexpr const char* recurrent_keys = R"("num_hidden_layers": 2, "full_attention_interval": 2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8,
    "linear_value_head_dim": 12)";

std::string dense_keys() {
  return std::string(R"("model_type": "qwen3_5_text", )") + recurrent_keys;
}

std::string mixture_keys() {
  return R"("model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": 5,
      "num_experts_per_tok": 2, "moe_intermediate_size": 24)";
}

// Its shared expert has a width of its own.
std::string hybrid_keys() {
  return std::string(R"("model_type": "qwen3_5_moe_text", "num_experts": 3,
      "num_experts_per_tok": 2, "moe_intermediate_size": 16,
      "shared_expert_intermediate_size": 20, )") +
         recurrent_keys;
}

void write_config(const TempDir& folder, const std::string& keys) {
  folder.write("config.json", "{" + keys + R"(, "vocab_size": 90, "max_position_embeddings": 128,
      "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "head_dim": 16,
      "num_key_value_heads": 1, "initializer_range": 0.05})");
}

ModelSpec spec_with(const std::string& keys) {
  const TempDir folder;
  write_config(folder, keys);
  return read_model_spec(folder.path());
}

struct Replies {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  int64_t cached_tokens = 0;
};

// Two requests together, of which one comes in chunks, and then one that starts as that one did.
Replies replies_on(Device& device, const ModelSpec& spec, WeightFormat format,
                   const Sampling& sampling = {}) {
  const auto communicator = single_communicator();
  TpDecoder decoder(
      device, *communicator, spec, *random_parameters(DType::f32),
      {.format = format,
       .limits = {.tokens = 40, .sequences = 2},
       .kv = {.least_tokens = 4 * page_tokens, .most_pages = 4, .saved_prefixes = 2}});
  const auto request_of = [&](int length, int64_t max_tokens) {
    Request request{.sampling = sampling, .max_tokens = max_tokens};
    request.prompt.resize(length);
    std::iota(request.prompt.begin(), request.prompt.end(), 1);
    return request;
  };
  Replies replies;
  const auto keep = [&](size_t /*index*/, const Completion& done) {
    replies.tokens.insert(replies.tokens.end(), done.tokens.begin(), done.tokens.end());
    replies.logprobs.insert(replies.logprobs.end(), done.logprobs.begin(), done.logprobs.end());
    replies.cached_tokens += done.cached_tokens;
  };
  Generator generator(decoder, std::nullopt);
  generator.generate(std::vector{request_of(66, 5), request_of(3, 8)}, {.on_finish = keep});
  generator.generate(std::vector{request_of(68, 4)}, {.on_finish = keep});
  return replies;
}

void expect_the_replies_of_the_cpu(const ModelSpec& spec) {
  const Replies expected = replies_on(*open_cpu_device({}), spec, WeightFormat::f32);
  const Replies actual = replies_on(*open_stand_in_gpu(), spec, WeightFormat::f32);
  EXPECT_EQ(actual.cached_tokens, page_tokens);
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_THAT(actual.logprobs, testing::Pointwise(testing::FloatNear(1e-5), expected.logprobs));
}

TEST(Layers, RecurrentLayersAndGatedAttentionGiveTheTokensOfTheCpu) {
  expect_the_replies_of_the_cpu(spec_with(dense_keys()));
}

TEST(Layers, ExpertsGiveTheTokensOfTheCpu) {
  expect_the_replies_of_the_cpu(spec_with(mixture_keys()));
  expect_the_replies_of_the_cpu(spec_with(hybrid_keys()));
}

TEST(Layers, NarrowExpertsLoseNoMoreThanOnTheCpu) {
  const ModelSpec spec = spec_with(mixture_keys());
  // A bias settles the replies, so that every format scores the same tokens.
  const Sampling forced{.logit_bias = {{5, 100}}};
  const Replies exact = replies_on(*open_cpu_device({}), spec, WeightFormat::f32, forced);
  const auto error_on = [&](Device& device, WeightFormat format) {
    const Replies replies = replies_on(device, spec, format, forced);
    double error = 0;
    for (size_t index = 0; index < exact.logprobs.size(); ++index) {
      error = std::hypot(error, replies.logprobs.at(index) - exact.logprobs[index]);
    }
    return error;
  };
  for (const WeightFormat format : {WeightFormat::bf16, WeightFormat::q4}) {
    // It has the CPU's kernels, and the weights of a device that does not calibrate.
    int64_t repeats = 0;
    const auto cpu = deferred(open_cpu_device({}), repeats);
    EXPECT_LT(error_on(*open_stand_in_gpu(), format), 1.25 * error_on(*cpu, format))
        << name_of(format);
  }
}

TEST(Layers, AnAdapterOnExpertsGivesTheTokensOfTheCpu) {
  ModelSpec spec = spec_with(mixture_keys());
  const Replies plain = replies_on(*open_cpu_device({}), spec, WeightFormat::f32);
  for (const DenseMlpSpec& expert :
       std::span(std::get<ExpertsSpec>(spec.layers[0].mlp).routed).subspan(1)) {
    spec.parameters[expert.up.weight].adapters[0].rank = 40;
    spec.parameters[expert.down.weight].adapters[0].rank = 60;
    spec.adapters = {0};
  }
  EXPECT_THAT(replies_on(*open_cpu_device({}), spec, WeightFormat::f32).logprobs,
              testing::Not(testing::Pointwise(testing::FloatNear(1e-4), plain.logprobs)));
  expect_the_replies_of_the_cpu(spec);
}

// Each step's loss and the norm of its gradient.
std::vector<double> training_metrics(Device& device, WeightFormat precision, bool recompute) {
  const TempDir folder;
  write_config(folder, hybrid_keys());
  const auto data = folder.write("rows.jsonl", R"({"input_ids": [5, 9, 2, 7, 7, 30, 41, 8, 1, 66]}
      {"input_ids": [3, 4]}
      {"input_ids": [80, 11, 12, 5, 9, 2, 19]})");
  const TrainSettings settings{
      .precision = precision,
      .from_scratch = true,
      .balancing_coefficient = 0.3,
      .data = {data},
      .batches = {.batch_size = 3},
      .steps = 2,
      .optimizer = {.kind = OptimizerKind::sgd},
      .schedule = {.kind = ScheduleKind::constant, .learning_rate = 0.1},
      .execution = {.micro_batch_size = 2, .recompute = recompute, .overlap = false}};
  std::vector<double> metrics;
  const auto keep = [&](const StepReport& report) {
    metrics.insert(metrics.end(), {report.loss, report.grad_norm});
  };
  train({.model_folder = folder.path(), .settings = settings}, *single_communicator(), device, {1},
        {.on_notice = [](const std::string&) {},
         .on_start = [](const RunSummary&) {},
         .on_step = keep,
         .should_stop = [] { return false; }});
  return metrics;
}

TEST(Layers, TrainAsOnTheCpu) {
  for (const auto& [precision, tolerance] :
       {std::pair{WeightFormat::f32, 1e-5}, std::pair{WeightFormat::bf16, 2e-2}}) {
    const bool recompute = precision == WeightFormat::f32;
    const auto expected = training_metrics(*open_cpu_device({}), precision, recompute);
    const auto actual = training_metrics(*open_stand_in_gpu(), precision, recompute);
    ASSERT_EQ(actual.size(), 4);
    for (size_t index = 0; index < actual.size(); ++index) {
      EXPECT_NEAR(actual[index], expected[index], tolerance * expected[index])
          << name_of(precision);
    }
  }
}

}  // namespace
}  // namespace shardlm::test
