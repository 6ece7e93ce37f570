#include "infer/generator.h"

#include "device/cpu/cpu_device.h"
#include "infer/speculate/draft_model.h"
#include "infer/speculate/speculator.h"
#include "infer/speed/benchmark.h"
#include "model/families/family.h"
#include "support/input_error.h"
#include "support/large_parameters.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

constexpr int64_t vocabulary = 90;
constexpr int64_t context = 150;

ModelSpec small_spec() {
  const TempDir folder;
  folder.write("config.json",
               R"({"model_type": "llama", "vocab_size": 90, "max_position_embeddings": 150,
             "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2,
             "num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": true})");
  return read_model_spec(folder.path());
}

struct Engine {
  explicit Engine(const DecoderSettings& settings = {.kv = {.most_pages = 100}},
                  const ModelSpec& spec = small_spec(),
                  const ParameterSource& parameters = *random_parameters(DType::f32))
      : decoder(*device, *communicator, spec, parameters, settings) {}

  std::vector<Completion> complete(std::span<const Request> requests) {
    std::vector<Completion> completions(requests.size());
    const auto keep = [&](size_t index, Completion done) { completions[index] = std::move(done); };
    generator.generate(requests, {.on_finish = keep});
    return completions;
  }

  Completion complete(const Request& request) { return complete({&request, 1}).front(); }

  std::unique_ptr<Device> device = open_cpu_device({});
  std::unique_ptr<Communicator> communicator = single_communicator();
  TpDecoder decoder;
  Generator generator{decoder, std::nullopt};
};

Request sampled(int64_t prompt_length, int64_t top_k = 0) {
  Request request{.sampling = {.temperature = 1, .top_k = top_k, .seed = 5}, .max_tokens = 12};
  for (int64_t index = 0; index < prompt_length; ++index) {
    request.prompt.push_back(static_cast<int32_t>((index * index + prompt_length) % vocabulary));
  }
  return request;
}

void expect_same(const Completion& actual, const Completion& expected) {
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(actual.logprobs, expected.logprobs);
}

TEST(Generator, GivesTheSameBitsAloneAsAmongOthersInSmallChunksAndTooFewPages) {
  const std::vector requests{sampled(60), sampled(58, 40), sampled(62), sampled(1, 3),
                             sampled(70, 80)};
  for (const WeightFormat format : {WeightFormat::f32, WeightFormat::bf16}) {
    Engine cramped(
        {.format = format, .limits = {.tokens = 7, .sequences = 3}, .kv = {.most_pages = 3}});
    const std::vector<Completion> together = cramped.complete(requests);
    for (size_t index = 0; index < requests.size(); ++index) {
      expect_same(together[index],
                  Engine({.format = format, .kv = {.most_pages = 2}}).complete(requests[index]));
    }
    cramped.generator.finish();
    EXPECT_GT(cramped.decoder.scheduler().preemptions(), 0);
    EXPECT_EQ(cramped.decoder.scheduler().free_pages(), 3);
  }
}

// The matrices whose names hold `word` get a format of their own.
ModelSpec with_format(ModelSpec spec, std::string_view word, WeightFormat format) {
  for (Parameter& parameter : spec.parameters) {
    if (parameter.name.find(word) != std::string::npos) parameter.format = format;
  }
  return spec;
}

TEST(Generator, HoldsAMatrixInItsOwnFormatWhateverTheModels) {
  const Completion in_q8 = Engine({.format = WeightFormat::q8}).complete(sampled(20));
  const ModelSpec spec = with_format(small_spec(), "weight", WeightFormat::q8);
  expect_same(Engine({.format = WeightFormat::bf16}, spec).complete(sampled(20)), in_q8);
}

// The greedy reply changes, but only by rounding, and not with the cut of its prompt.
void expect_only_rounding(const ModelSpec& spec, WeightFormat format) {
  Request request = sampled(20, 1);
  request.max_tokens = 3;
  const LargeParameters weights;
  const Completion usual = Engine({.format = format}, small_spec(), weights).complete(request);
  const Completion own = Engine({.format = format}, spec, weights).complete(request);
  EXPECT_NE(own.logprobs, usual.logprobs);
  EXPECT_THAT(own.logprobs, testing::Pointwise(testing::FloatNear(0.03), usual.logprobs));
  expect_same(Engine({.format = format, .limits = {.tokens = 7}}, spec, weights).complete(request),
              own);
}

TEST(Generator, RunsMatricesThatShareAnInputInDifferentFormats) {
  for (const std::string_view word :
       {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}) {
    SCOPED_TRACE(word);
    expect_only_rounding(with_format(small_spec(), word, WeightFormat::q8), WeightFormat::f32);
    expect_only_rounding(with_format(small_spec(), word, WeightFormat::f32), WeightFormat::bf16);
  }
}

TEST(Generator, KeepsKeysAndValuesInATypeOfTheirOwn) {
  ModelSpec spec = small_spec();
  spec.kv_dtype = DType::bf16;
  expect_only_rounding(spec, WeightFormat::f32);
  spec.kv_dtype = DType::i8;
  expect_only_rounding(spec, WeightFormat::f32);
  spec.kv_dtype = DType::f32;
  expect_only_rounding(spec, WeightFormat::bf16);
}

TEST(Generator, GivesTheSameBitsFromTheLastRequestsCache) {
  Engine warm;
  Request request = sampled(60);
  const Completion first = warm.complete(request);
  request.prompt.insert(request.prompt.end(), first.tokens.begin(), first.tokens.begin() + 8);
  request.prompt.insert(request.prompt.end(), {1, 2, 3});
  const Completion second = warm.complete(request);
  expect_same(second, Engine().complete(request));
  EXPECT_EQ(first.cached_tokens, 0);
  EXPECT_EQ(second.cached_tokens, page_tokens);
}

TEST(Generator, TellsHowFarAPromptHasBeenReadUntilItsLastChunk) {
  Engine engine({.limits = {.tokens = 40, .sequences = 1}, .kv = {.most_pages = 3}});
  std::vector<std::array<int64_t, 3>> heard;
  const auto keep = [&](size_t /*index*/, PromptProgress progress) {
    heard.push_back({progress.read_tokens, progress.cached_tokens, progress.prompt_tokens});
  };
  Request request = sampled(100);
  const Listener listener{.on_progress = keep, .on_finish = [](auto&&...) {}};
  engine.generator.generate({&request, 1}, listener);
  request.prompt.resize(130, 1);
  engine.generator.generate({&request, 1}, listener);
  EXPECT_EQ(heard, (decltype(heard){{40, 0, 100}, {80, 0, 100}, {104, 64, 130}}));
}

TEST(Generator, ACancelledRequestSaysNoMoreAndLeavesItsPagesToTheRetry) {
  Engine engine({.limits = {.sequences = 1}, .kv = {.most_pages = 3}});
  int64_t tokens = 0;
  const Listener listener{.on_token = [&](auto&&...) { ++tokens; },
                          .on_finish = [](auto&&...) { ADD_FAILURE(); }};
  const RequestId running = engine.generator.start(sampled(70), listener, 0);
  const RequestId waiting = engine.generator.start(sampled(5), listener, 1);
  engine.generator.step();
  EXPECT_TRUE(engine.generator.cancel(waiting));
  EXPECT_TRUE(engine.generator.cancel(running));
  EXPECT_FALSE(engine.generator.cancel(running));
  EXPECT_EQ(engine.decoder.scheduler().free_pages(), 3);

  const Completion retry = engine.complete(sampled(70));
  expect_same(retry, Engine().complete(sampled(70)));
  EXPECT_EQ(retry.cached_tokens, page_tokens);
  EXPECT_EQ(tokens, 1);
}

TEST(Generator, GoesOnFromAnyTokenOfAReplyThatAnotherBegan) {
  Request request = sampled(58);
  request.sampling.frequency_penalty = 2;
  request.sampling.repetition_penalty = 1.5;
  const Completion whole = Engine().complete(request);
  for (size_t next = 0; next < whole.tokens.size(); ++next) {
    std::vector<int32_t> heard;
    Engine().generator.generate(
        {&request, 1},
        {.on_token = [&](size_t, const ScoredToken& token, auto) { heard.push_back(token.id); },
         .on_finish = [&](size_t, const Completion& done) { expect_same(done, whole); }});
    EXPECT_TRUE(std::ranges::equal(heard, std::span(whole.tokens).subspan(next)));
    request.reply_so_far.push_back({whole.tokens[next], whole.logprobs[next]});
  }
}

TEST(Generator, SharesPagesOnlyWithinASalt) {
  const auto salted = [](const char* salt) {
    Request request = sampled(70);
    request.owner.cache_salt = salt;
    return request;
  };
  Engine engine;
  // Those that arrive together do not wait for one another's pages either.
  const std::vector requests{salted("north"), salted("south"), salted(""), salted("south")};
  std::vector<int64_t> cached;
  for (const Completion& completion : engine.complete(requests))
    cached.push_back(completion.cached_tokens);
  EXPECT_EQ(cached, (std::vector<int64_t>{0, 0, 0, page_tokens}));
  EXPECT_EQ(engine.complete(salted("east")).cached_tokens, 0);
  EXPECT_EQ(engine.complete(salted("north")).cached_tokens, page_tokens);
}

TEST(Generator, AGroupThatHasEveryPlaceOrEveryPageMakesWayForAnother) {
  for (const int64_t pages : {100, 2}) {
    Engine engine({.limits = {.sequences = 4}, .kv = {.most_pages = pages}});
    std::map<size_t, Completion> done;
    const Listener listener{.on_finish = [&](size_t index, Completion completion) {
      done[index] = std::move(completion);
    }};
    for (int64_t index = 0; index < 6; ++index)
      engine.generator.start(sampled(3 + index), listener, index);
    engine.generator.step();
    Request late = sampled(9);
    late.owner.group = 1;
    late.max_tokens = 1;
    engine.generator.start(late, listener, 6);
    engine.generator.step();
    EXPECT_TRUE(done.contains(6)) << pages;

    while (!engine.generator.is_idle())
      engine.generator.step();
    Engine alone;
    for (int64_t index = 0; index < 6; ++index)
      expect_same(done.at(index), alone.complete(sampled(3 + index)));
  }
}

TEST(Generator, ScoresAReplyInAPromptAsWhenItWasGenerated) {
  Engine engine;
  Request request = sampled(70);
  const Completion reply = engine.complete(request);
  request.prompt.insert(request.prompt.end(), reply.tokens.begin(), reply.tokens.end());
  request.scores_prompt = true;
  request.max_tokens = 0;

  std::vector<ScoredToken> scored;
  engine.generator.generate(
      {&request, 1},
      {.on_prompt = [&](size_t, std::vector<ScoredToken> tokens) { scored = std::move(tokens); },
       .on_finish = [](size_t, const Completion& done) { EXPECT_TRUE(done.tokens.empty()); }});
  ASSERT_EQ(scored.size(), request.prompt.size() - 1);
  for (size_t index = 0; index < reply.tokens.size(); ++index) {
    EXPECT_EQ(scored[69 + index], (ScoredToken{reply.tokens[index], reply.logprobs[index]}));
  }
}

TEST(Generator, ARequestThatCannotGoOnFailsAlone) {
  Request stuck = sampled(5);
  for (int32_t id = 0; id < vocabulary; ++id) {
    stuck.sampling.logit_bias.push_back({id, -std::numeric_limits<float>::infinity()});
  }
  Engine engine;
  std::vector<size_t> failed;
  Completion other;
  engine.generator.generate(
      std::vector{stuck, sampled(9)},
      {.on_finish = [&](size_t, Completion done) { other = std::move(done); },
       .on_error = [&](size_t index, const std::string&) { failed.push_back(index); }});
  EXPECT_EQ(failed, std::vector<size_t>{0});
  expect_same(other, Engine().complete(sampled(9)));
  EXPECT_EQ(engine.decoder.scheduler().pool().used(), 0);
}

// Always proposes the last token of the vocabulary.
class StubbornNetwork final : public DraftNetwork {
 public:
  Answer start(const StepRecord& /*step*/, std::span<const DraftQuery> queries,
               int64_t candidates) override {
    return extend(queries, candidates);
  }
  Answer extend(std::span<const DraftQuery> queries, int64_t /*candidates*/) override {
    return {std::vector(queries.size(), Forecast{{{vocabulary - 1, 0}}})};
  }
  void forget(SequenceId /*sequence*/) override {}
};

// That token's embedding is NaN.
class DamagedParameters final : public ParameterSource {
 public:
  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    LargeParameters().read_rows(parameter, rows, target);
    if (parameter.name != "model.embed_tokens.weight" || rows.end < vocabulary) return;
    std::ranges::fill(target.last(sizeof(float)), std::byte{0xFF});
  }
};

TEST(Generator, ADraftThatIsNotFiniteHarmsNeitherItsReplyNorTheNext) {
  Request request = sampled(5, 1);
  request.sampling.logit_bias = {{vocabulary - 1, -100}};
  const DecoderSettings settings{.limits = {.spare_rows = 4}, .kv = {.most_pages = 1}};
  const Completion expected = Engine(settings, small_spec(), DamagedParameters()).complete(request);

  Engine engine(settings, small_spec(), DamagedParameters());
  Speculator speculator(engine.decoder, std::make_unique<StubbornNetwork>(), 3);
  Completion drafted;
  Generator(engine.decoder, std::nullopt, &speculator)
      .generate({&request, 1},
                {.on_finish = [&](size_t, Completion done) { drafted = std::move(done); }});
  EXPECT_EQ(drafted.drafted, 3);
  expect_same(drafted, expected);
  expect_same(engine.complete(request), expected);
}

TEST(Generator, ADraftModelThatIsTheModelIsAlwaysRightAndSavesSteps) {
  for (const Request& request : {sampled(60, 1), sampled(60, 20)}) {
    const DecoderSettings settings{.limits = {.spare_rows = 4}, .kv = {.most_pages = 2}};
    const LargeParameters weights;
    Engine engine(settings, small_spec(), weights);
    Speculator speculator(
        engine.decoder,
        std::make_unique<DraftModel>(engine.decoder, small_spec(), weights, settings), 3);
    Generator generator(engine.decoder, std::nullopt, &speculator);
    Completion done;
    const Listener listener{.on_finish = [&](size_t, Completion own) { done = std::move(own); }};
    generator.start(request, listener, 0);
    int steps = 0;
    for (; !generator.is_idle(); ++steps) {
      generator.step();
    }
    // One token from the prompt, and then 4, 4 and 3.
    EXPECT_EQ(steps, 4);
    EXPECT_EQ(done.drafted, 8);
    EXPECT_EQ(done.accepted, 8);
  }
}

TEST(Generator, EndsWithAnyEosAndKeepsIt) {
  Request request = sampled(5);
  std::vector<int32_t> tokens = Engine().complete(request).tokens;
  request.eos_ids = {vocabulary, tokens.at(4)};
  tokens.erase(std::ranges::find(tokens, tokens.at(4)) + 1, tokens.end());

  const Completion completion = Engine().complete(request);
  EXPECT_EQ(completion.tokens, tokens);
  EXPECT_EQ(completion.finish_reason, FinishReason::stop);
}

TEST(Generator, EndsWhenTheContextIsFull) {
  const Completion completion = Engine().complete(sampled(context - 3));
  EXPECT_EQ(completion.tokens.size(), 3U);
  EXPECT_EQ(completion.finish_reason, FinishReason::length);
}

TEST(Generator, RefusesPromptsThatCannotRun) {
  Engine engine;
  EXPECT_THAT([&] { engine.complete(sampled(context)); }, refuses_with("context of 150"));
  EXPECT_THAT([&] { engine.complete(sampled(0)); }, refuses_with("empty"));
  EXPECT_THAT([&] { engine.complete(Request{.prompt = {90}}); }, refuses_with("ids 0 to 89"));
}

TEST(Benchmark, RunsEverySequenceToItsLengthAndLeavesNoPageBehind) {
  const BenchmarkSettings benchmark{
      .batch_sizes = {3}, .input_length = 60, .output_length = 6, .warm_up = 1, .iterations = 1};
  DecoderSettings settings{.limits = {.tokens = 50}};
  make_room_for(benchmark, settings);
  Engine engine(settings);

  const BenchmarkResult result = run_benchmark(engine.decoder, benchmark, 3);
  EXPECT_NEAR(result.context_tokens_per_s * result.first_token_ms / 1000, 3 * 60, 1e-6);
  EXPECT_EQ(engine.decoder.scheduler().free_pages(), 6);
}

TEST(Benchmark, QuantilesInterpolate) {
  EXPECT_EQ(quantile({4, 1, 2, 3}, 0.5), 2.5);
  EXPECT_EQ(quantile({0, 100}, 0.95), 95);
  EXPECT_EQ(quantile({7}, 0.95), 7);
}

}  // namespace
}  // namespace shardlm
