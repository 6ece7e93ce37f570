// The whole engine on devices that work late and replay their steps, against the plain CPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "comm/profile.h"
#include "comm/profiled.h"
#include "cuda/deferred_device.h"
#include "cuda/host_stream.h"
#include "device/cpu/cpu_device.h"
#include "infer/generator.h"
#include "model/families/family.h"
#include "support/temp_dir.h"

namespace shardlm::test {
namespace {

constexpr auto configs = {
    R"({"model_type": "qwen3", "vocab_size": 90, "max_position_embeddings": 128, "hidden_size": 32,
        "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 16, "num_hidden_layers": 1})",
    R"({"model_type": "gemma3_text", "vocab_size": 90, "max_position_embeddings": 128,
        "hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 5,
        "sliding_window_pattern": 2, "query_pre_attn_scalar": 12})",
    R"({"model_type": "gpt2", "vocab_size": 90, "n_positions": 128, "n_embd": 16, "n_head": 2,
        "n_layer": 1})"};

Request request_of(int prompt_length, int64_t max_tokens, const Sampling& sampling) {
  Request request{.sampling = sampling, .max_tokens = max_tokens};
  request.prompt.resize(prompt_length);
  std::iota(request.prompt.begin(), request.prompt.end(), 1);
  return request;
}

// More requests than run at once. A prompt comes in chunks and a reply crosses into a new page.
// The sampler with a penalty fetches every logit, and the others only the best.
std::vector<Completion> generate_on(Device& device, const char* config, WeightFormat format) {
  const std::vector requests{request_of(62, 7, {}),
                             request_of(3, 5, {.temperature = 1, .top_k = 5, .seed = 1}),
                             request_of(1, 4, {.repetition_penalty = 2})};
  const TempDir folder;
  folder.write("config.json", config);
  const auto communicator = single_communicator();
  TpDecoder decoder(device, *communicator, read_model_spec(folder.path()),
                    *random_parameters(DType::f32),
                    {.format = format,
                     .limits = {.tokens = 40, .sequences = 2},
                     .kv = {.least_tokens = 4 * page_tokens, .most_pages = 4}});
  std::vector<Completion> completions(requests.size());
  const auto keep = [&](size_t index, Completion done) { completions[index] = std::move(done); };
  Generator(decoder, std::nullopt).generate(requests, {.on_finish = keep});
  return completions;
}

void expect_what_the_cpu_generates(Device& device, WeightFormat format, float tolerance) {
  for (const char* config : configs) {
    const auto expected = generate_on(*open_cpu_device({}), config, format);
    const auto actual = generate_on(device, config, format);
    for (size_t index = 0; index < expected.size(); ++index) {
      ASSERT_FALSE(expected[index].tokens.empty());
      EXPECT_EQ(actual[index].tokens, expected[index].tokens);
      EXPECT_THAT(actual[index].logprobs,
                  testing::Pointwise(testing::FloatNear(tolerance), expected[index].logprobs));
    }
  }
}

TEST(Engine, GivesTheSameBitsOnAQueueThatRunsNothingUntilSynced) {
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::bf16}) {
    int64_t repeats = 0;
    expect_what_the_cpu_generates(*deferred(open_cpu_device({}), repeats), format, 0);
    EXPECT_GT(repeats, 0);
  }
}

TEST(Engine, GivesTheSameTokensOnTheCudaKernels) {
  expect_what_the_cpu_generates(*open_stand_in_gpu(), WeightFormat::f32, 1e-5);
}

TEST(Engine, GivesTheSameTokensOnTheCudaKernelsWhenProfiled) {
  Profile profile(0);
  const auto gpu = open_stand_in_gpu();
  expect_what_the_cpu_generates(*profiled(*gpu, profile), WeightFormat::f32, 1e-5);
}

TEST(Profile, WaitsForEachKernelAndReplaysNone) {
  int64_t repeats = 0;
  Profile profile(0);
  const auto late = deferred(open_cpu_device({}), repeats);
  const auto device = profiled(*late, profile);
  expect_what_the_cpu_generates(*device, WeightFormat::f32, 0);
  EXPECT_EQ(repeats, 0);

  float value = 1;
  const auto queue = device->create_queue();
  queue->run(Clear{Tensor::dense(&value, DType::f32, 1, 1)});
  EXPECT_EQ(value, 0);
}

}  // namespace
}  // namespace shardlm::test
