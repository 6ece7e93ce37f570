// What a server asks of the engine, on devices that work late and replay their steps: requests that
// come and go, shared prefixes, scored prompts, grammars and quantized weights.
#include <fmt/format.h>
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
#include "text/grammar/grammar.h"

namespace shardlm::test {
namespace {

using testing::AnyOf;
using testing::FloatNear;
using testing::Pointwise;

constexpr int64_t vocabulary = 94;
constexpr const char* config =
    R"({"model_type": "llama", "vocab_size": 94, "max_position_embeddings": 128, "hidden_size": 32,
        "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1,
        "num_hidden_layers": 1, "tie_word_embeddings": true})";

// A token for each visible character of ASCII.
std::string tokenizer_json() {
  std::string entries;
  for (int id = 0; id < vocabulary; ++id) {
    entries += fmt::format(R"({}"\u{:04x}": {})", id == 0 ? "" : ", ", '!' + id, id);
  }
  return fmt::format(
      R"({{"model": {{"type": "BPE", "vocab": {{{}}}, "merges": []}}, "decoder": {{"type":
          "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}}}})",
      entries);
}

struct Visit {
  Request request;
  int arrival_step = 0;
  int cancel_step = -1;
};

// All that the listener heard, request by request.
struct Transcript {
  std::vector<int32_t> ids;
  std::vector<float> logprobs;
  std::vector<std::string> texts;
  // -1 for a request that did not finish.
  std::vector<int64_t> cached_tokens;

  void add(const ScoredToken& token) {
    ids.push_back(token.id);
    logprobs.push_back(token.logprob);
    for (const LikelyToken& likely : token.top) {
      ids.push_back(likely.id);
      logprobs.push_back(likely.logprob);
    }
  }
};

Request with_prompt(int length, Request request) {
  request.prompt.resize(length);
  std::iota(request.prompt.begin(), request.prompt.end(), 1);
  return request;
}

class Serving : public testing::Test {
 protected:
  Serving() {
    folder_.write("config.json", config);
    folder_.write("tokenizer.json", tokenizer_json());
  }

  std::vector<Visit> busy_day() const {
    const auto grammar = std::make_shared<GrammarMatcher>(
        *GrammarCompiler(Tokenizer(folder_.path()), vocabulary, {})
             .compile({.content_schema = R"({"enum": ["red", "green"]})"}));
    const Sampling sampled{.temperature = 1, .seed = 1};
    return {{with_prompt(70, {.max_tokens = 12, .top_logprobs = 3})},
            {with_prompt(66, {.sampling = sampled, .max_tokens = 9, .grammar = grammar})},
            {with_prompt(2, {.sampling = sampled, .max_tokens = 50}), 3, 7},
            {with_prompt(9, {.max_tokens = 3, .top_logprobs = 2, .scores_prompt = true}), 6},
            {with_prompt(68, {.max_tokens = 4}), 16}};
  }

  Transcript serve(Device& device, WeightFormat format, const std::vector<Visit>& visits) const {
    const auto communicator = single_communicator();
    TpDecoder decoder(device, *communicator, read_model_spec(folder_.path()),
                      *random_parameters(DType::f32),
                      {.format = format,
                       .limits = {.tokens = 40, .sequences = 3},
                       .kv = {.least_tokens = 4 * page_tokens, .most_pages = 4}});
    Transcript heard{.texts = std::vector<std::string>(visits.size()),
                     .cached_tokens = std::vector<int64_t>(visits.size(), -1)};
    const Listener listener{
        .on_prompt =
            [&](size_t, const std::vector<ScoredToken>& tokens) {
              for (const ScoredToken& token : tokens)
                heard.add(token);
            },
        .on_token = [&](size_t, const ScoredToken& token, std::string_view) { heard.add(token); },
        .on_finish =
            [&](size_t index, const Completion& done) {
              heard.texts[index] = done.text;
              heard.cached_tokens[index] = done.cached_tokens;
            }};

    Generator generator(decoder, Tokenizer(folder_.path()));
    std::vector<RequestId> ids(visits.size());
    for (int step = 0; step <= visits.back().arrival_step || !generator.is_idle(); ++step) {
      for (size_t index = 0; index < visits.size(); ++index) {
        const Visit& visit = visits[index];
        if (step == visit.arrival_step)
          ids[index] = generator.start(visit.request, listener, index);
        if (step != visit.cancel_step) continue;
        EXPECT_TRUE(generator.cancel(ids[index]));
        // As after logits that were not finite, so that pages get wiped between replayed steps.
        decoder.scheduler().distrust_unused_pages();
      }
      generator.step();
    }
    return heard;
  }

  void expect_what_the_cpu_serves(Device& device, WeightFormat format, float tolerance) const {
    const Transcript expected = serve(*open_cpu_device({}), format, busy_day());
    const Transcript actual = serve(device, format, busy_day());
    EXPECT_THAT(actual.cached_tokens, testing::ElementsAre(0, page_tokens, -1, 0, page_tokens));
    EXPECT_THAT(actual.texts[1], AnyOf(R"("red")", R"("green")"));
    EXPECT_EQ(actual.texts, expected.texts);
    EXPECT_EQ(actual.ids, expected.ids);
    EXPECT_THAT(actual.logprobs, Pointwise(FloatNear(tolerance), expected.logprobs));
  }

 private:
  TempDir folder_;
};

TEST_F(Serving, GivesTheSameBitsOnAQueueThatRunsNothingUntilSynced) {
  // Not q4, which only the host calibrates.
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::q8}) {
    int64_t repeats = 0;
    expect_what_the_cpu_serves(*deferred(open_cpu_device({}), repeats), format, 0);
    EXPECT_GT(repeats, 0);
  }
}

TEST_F(Serving, GivesTheSameTokensOnTheCudaKernels) {
  expect_what_the_cpu_serves(*open_stand_in_gpu(), WeightFormat::f32, 1e-5);
}

TEST_F(Serving, QuantizedWeightsLoseNoMoreOnTheCudaKernelsThanOnTheCpu) {
  // Biases settle the replies, so that every format scores the same tokens.
  const auto forced = [](int32_t id) { return Sampling{.logit_bias = {{id, 100}}}; };
  const std::vector<Visit> visits{
      {with_prompt(40, {.sampling = forced(5), .max_tokens = 6})},
      {with_prompt(24, {.sampling = forced(7), .max_tokens = 6, .scores_prompt = true})}};
  const Transcript exact = serve(*open_cpu_device({}), WeightFormat::f32, visits);
  const auto error_on = [&](Device& device, WeightFormat format) {
    const Transcript heard = serve(device, format, visits);
    EXPECT_EQ(heard.ids, exact.ids);
    double error = 0;
    for (size_t index = 0; index < exact.logprobs.size(); ++index) {
      error = std::hypot(error, heard.logprobs.at(index) - exact.logprobs[index]);
    }
    return error;
  };
  for (const WeightFormat format : {WeightFormat::q8, WeightFormat::q4}) {
    // It has the CPU's kernels, and the weights of a device that does not calibrate.
    int64_t repeats = 0;
    const auto cpu = deferred(open_cpu_device({}), repeats);
    EXPECT_LT(error_on(*open_stand_in_gpu(), format), 1.25 * error_on(*cpu, format))
        << name_of(format);
  }
}

}  // namespace
}  // namespace shardlm::test
