#include "serve/openai/requests.h"

#include <gmock/gmock.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <random>

#include "serve/openai/routes.h"
#include "support/input_error.h"

namespace shardlm::serve::openai {
namespace {

// Has every field that is read, on any route but for `messages` and `logprobs`.
constexpr std::string_view full_body = R"({
  "model": "m", "prompt": [[1, 2], "text"], "tokens": [3], "n": 2.0, "best_of": 2,
  "max_tokens": 1e30, "temperature": 0.5, "top_k": -1, "top_p": 1, "min_p": 0.25,
  "repetition_penalty": 2, "presence_penalty": -2, "frequency_penalty": 2, "seed": -1,
  "logit_bias": {"7": -100}, "stop": ["", "end"], "ignore_eos": true, "stream": true,
  "stream_options": {"include_usage": true}, "top_logprobs": 0, "typical_p": 1,
  "response_format": {"type": "json_schema", "json_schema": {"schema": {"b": 1, "a": 2}}},
  "tools": [], "reasoning_effort": "low", "parallel_tool_calls": false, "echo": false})";

TEST(Requests, ReadsEveryOption) {
  const ReplyRequest asked = read_completion_request(full_body);
  EXPECT_THAT(std::get<chat::RawPrompts>(asked.request.input).prompts,
              testing::ElementsAre(chat::Prompt(std::vector{1, 2}), chat::Prompt("text")));
  const chat::ReplyOptions& reply = asked.request.options;
  EXPECT_EQ(reply.choices, 2);
  EXPECT_EQ(reply.max_tokens, std::numeric_limits<int64_t>::max());
  EXPECT_EQ(reply.top_k, 0);
  EXPECT_EQ(reply.min_p, 0.25F);
  EXPECT_EQ(reply.seed, std::numeric_limits<uint64_t>::max());
  EXPECT_THAT(reply.logit_bias, testing::ElementsAre(testing::FieldsAre(7, -100)));
  EXPECT_THAT(reply.stop_strings, testing::ElementsAre("end"));
  EXPECT_EQ(reply.schema, R"({"b":1,"a":2})");
  EXPECT_TRUE(reply.ignore_eos && asked.stream && asked.stream_usage);
}

TEST(Requests, OnlyACompletionHasADefaultLength) {
  EXPECT_EQ(
      read_completion_request(R"({"prompt": "", "max_tokens": null})").request.options.max_tokens,
      16);
  EXPECT_EQ(read_chat_request(R"({"messages": []})").request.options.max_tokens, std::nullopt);
}

TEST(Requests, NamesTheWholePathOfABadValue) {
  const auto reading = [](std::string_view member) {
    return [=] { read_completion_request(fmt::format(R"({{"prompt": ["", ""], {}}})", member)); };
  };
  EXPECT_THAT(reading(R"("stop": ["a", 1])"), refuses_with("stop[1] must be a string"));
  EXPECT_THAT(reading(R"("logit_bias": {"1": 101})"), refuses_with("logit_bias.1 is 101"));
  EXPECT_THAT(reading(R"("logit_bias": {"99999999999": 1})"), refuses_with("not a token id"));
  EXPECT_THAT(reading(R"("response_format": {"type": "json_schema"})"),
              refuses_with("response_format.json_schema is missing"));
  EXPECT_THAT(reading(R"("n": 65)"), refuses_with("n times the number of prompts"));
}

// Returns how many readers took it. Any exception but an InputError fails the test.
int read_on_every_route(const std::string& body) {
  int taken = 0;
  const auto attempt = [&](auto read) {
    try {
      read(body);
      ++taken;
    } catch (const InputError& error) {
      EXPECT_TRUE(Json::accept(protocol().refusal(error).body)) << body;
    }
  };
  attempt(read_chat_request);
  attempt(read_completion_request);
  attempt(read_tokenize_request);
  attempt(read_detokenize_request);
  return taken;
}

TEST(Requests, AnyValueAnywhereIsReadOrRefused) {
  const Json values = Json::parse(R"([null, true, 0, -1, 0.5, 1e308, -1e308, 9223372036854775807,
    18446744073709551615, -9223372036854775808, "", "x", [], [null], [[]], [{}], {}, {"": null}])");
  Json body = Json::parse(full_body);
  for (const bool chat : {false, true}) {
    if (chat) body["messages"] = Json::array();
    const Json leaves = body.flatten();
    for (const auto& leaf : leaves.items()) {
      for (Json::json_pointer place(leaf.key()); !place.empty(); place.pop_back()) {
        int taken = 0;
        for (const Json& value : values) {
          Json changed = body;
          changed[place] = value;
          taken += read_on_every_route(changed.dump());
        }
        EXPECT_GT(taken, 0) << place;
      }
    }
  }
}

TEST(Requests, DamagedBytesAreReadOrRefused) {
  std::mt19937 random(1);
  int taken = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string body(full_body);
    const size_t place = random() % body.size();
    body.replace(place, random() % 3, random() % 3, static_cast<char>(random()));
    taken += read_on_every_route(body);
  }
  EXPECT_GT(taken, 0);
}

}  // namespace
}  // namespace shardlm::serve::openai
