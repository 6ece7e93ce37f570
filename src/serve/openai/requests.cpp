#include "serve/openai/requests.h"

#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>

#include "infer/request.h"
#include "serve/openai/error.h"
#include "serve/openai/field.h"
#include "serve/openai/unsupported.h"

namespace shardlm::openai {
namespace {

constexpr int64_t unbounded = std::numeric_limits<int64_t>::max();
// OpenAI's, for /v1/completions alone.
constexpr int64_t default_completion_tokens = 16;

std::shared_ptr<const Json> read_body(std::string_view bytes) {
  return std::make_shared<const Json>(parse_json(bytes, "the request's body"));
}

std::string read_model(const Field& body) {
  return body["model"].text().value_or("");
}

// One value stands for the list of that value alone.
std::vector<Field> one_or_more(const Field& field, size_t most) {
  return field && !field.json()->is_array() ? std::vector{field} : field.items(most);
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  std::vector<std::string> strings;
  for (const Field& item : one_or_more(stop, max_stop_strings)) {
    std::string text = item.text().value_or("");
    if (text.size() > max_stop_bytes) {
      item.refuse(fmt::format("is longer than {} bytes, the limit", max_stop_bytes));
    }
    // Front ends send an empty box as an empty string.
    if (!text.empty()) strings.push_back(std::move(text));
  }
  return strings;
}

std::vector<LogitBias> read_logit_bias(const Field& field) {
  std::vector<LogitBias> biases;
  for (const auto& [key, bias] : field.members(max_biased_tokens)) {
    int32_t id = -1;
    const char* const end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end || id < 0) {
      field.refuse(fmt::format("has the key \"{}\", which is not a token id", printable(key)));
    }
    biases.push_back({id, *bias.required().number({-100, 100})});
  }
  return biases;
}

std::optional<uint64_t> read_seed(const Field& seed) {
  if (seed && seed.json()->is_number_integer()) return seed.json()->get<uint64_t>();
  return seed.integer({-unbounded, unbounded});
}

std::string read_cache_salt(const Field& field) {
  std::string salt = field.text().value_or("");
  // An empty one is a secret that was not filled in, and would keep nothing apart.
  if (field && (salt.empty() || salt.size() > max_salt_bytes)) {
    field.refuse(fmt::format("must have 1 to {} bytes, or be left out", max_salt_bytes));
  }
  return salt;
}

std::optional<std::string> read_schema(const Field& format) {
  if (!format) return std::nullopt;
  const std::string type = *format["type"].required().text();
  if (type == "text") return std::nullopt;
  if (type != "json_object" && type != "json_schema") {
    format["type"].refuse(R"(must be "text", "json_object" or "json_schema")");
  }
  // llama.cpp's clients put a schema beside "json_object".
  const Field schema =
      (type == "json_schema" ? format["json_schema"].required() : format)["schema"];
  if (!schema) return std::string(any_object_schema);
  if (!schema.json()->is_object()) schema.refuse("must be an object", "invalid_type");
  return schema.json()->dump();
}

std::optional<int64_t> read_max_tokens(const Field& body, int64_t least) {
  // llama.cpp's clients ask for no limit with -1.
  const Field field = body["max_tokens"];
  const auto older = field && *field.json() == -1 ? unbounded : field.integer({least, unbounded});
  const auto newer = body["max_completion_tokens"].integer({least, unbounded});
  return newer ? newer : older;
}

// All but the length and the log-probabilities, which each route has in its own way.
ReplyOptions read_reply_options(const Field& body) {
  ReplyOptions options;
  options.n = body["n"].integer({1, max_choices}).value_or(1);
  if (body["best_of"].integer({1, unbounded}).value_or(1) > options.n) {
    body["best_of"].refuse("is not supported, unless it equals n", "unsupported_parameter");
  }
  options.temperature = body["temperature"].number({0, 2});
  // vLLM's clients turn it off with -1.
  if (const auto top_k = body["top_k"].integer({-1, unbounded})) {
    options.top_k = std::max<int64_t>(*top_k, 0);
  }
  options.top_p = body["top_p"].number({0, 1});
  options.min_p = body["min_p"].number({0, 1});
  options.repetition_penalty = body["repetition_penalty"].number({0.01, 100});
  options.presence_penalty = body["presence_penalty"].number({-2, 2}).value_or(0);
  options.frequency_penalty = body["frequency_penalty"].number({-2, 2}).value_or(0);
  options.logit_bias = read_logit_bias(body["logit_bias"]);
  options.seed = read_seed(body["seed"]);
  options.stop_strings = read_stop_strings(body["stop"]);
  options.ignore_eos = body["ignore_eos"].flag().value_or(false);
  options.schema = read_schema(body["response_format"]);
  options.cache_salt = read_cache_salt(body["cache_salt"]);
  options.stream = body["stream"].flag().value_or(false);
  options.stream_usage = body["stream_options"]["include_usage"].flag().value_or(false);
  return options;
}

Conversation read_conversation(std::shared_ptr<const Json> json) {
  const Field body(*json);
  ChatInputs inputs;
  inputs.messages = body["messages"].required().json();
  inputs.tools = body["tools"].json();
  inputs.tool_choice = body["tool_choice"].json();
  inputs.chat_template_kwargs = body["chat_template_kwargs"].json();
  inputs.reasoning_effort = body["reasoning_effort"].text();
  inputs.parallel_tool_calls = body["parallel_tool_calls"].flag().value_or(true);
  inputs.add_generation_prompt = body["add_generation_prompt"].flag().value_or(true);
  return {std::move(json), std::move(inputs)};
}

std::vector<Prompt> read_prompts(const Field& field) {
  const Json& json = *field.required().json();
  if (json.is_array() && json.empty()) field.refuse("is an empty list");
  if (json.is_array() && json.front().is_number()) return {field.token_ids()};
  std::vector<Prompt> prompts;
  for (const Field& item : one_or_more(field, max_choices)) {
    if (item.required().json()->is_array()) {
      prompts.emplace_back(item.token_ids());
    } else {
      prompts.emplace_back(*item.text());
    }
  }
  return prompts;
}

}  // namespace

ChatRequest read_chat_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  refuse_unsupported(body, Route::chat);
  ChatRequest request;
  request.model = read_model(body);
  request.conversation = read_conversation(json);
  request.reply = read_reply_options(body);
  request.reply.max_tokens = read_max_tokens(body, 1);

  const int64_t top = body["top_logprobs"].integer({0, max_top_logprobs}).value_or(0);
  if (body["logprobs"].flag().value_or(false)) {
    request.reply.top_logprobs = top;
  } else if (top > 0) {
    body["top_logprobs"].refuse("needs logprobs to be true");
  }
  return request;
}

CompletionRequest read_completion_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  refuse_unsupported(body, Route::completions);
  CompletionRequest request;
  request.model = read_model(body);
  request.prompts = read_prompts(body["prompt"]);
  request.add_special_tokens = body["add_special_tokens"].flag().value_or(true);
  request.echo = body["echo"].flag().value_or(false);
  request.reply = read_reply_options(body);
  request.reply.max_tokens = read_max_tokens(body, 0).value_or(default_completion_tokens);
  if (const Field logprobs = body["logprobs"]; logprobs && *logprobs.json() != false) {
    request.reply.top_logprobs = logprobs.integer({0, max_top_logprobs});
  }
  if (request.reply.n * std::ssize(request.prompts) > max_choices) {
    body["n"].refuse(fmt::format("times the number of prompts must be at most {}", max_choices));
  }
  return request;
}

TokenizeRequest read_tokenize_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  TokenizeRequest request;
  request.model = read_model(body);
  if (body["messages"]) {
    refuse_unsupported_rendering(body);
    request.input = read_conversation(json);
  } else {
    request.input = *body["prompt"].required().text();
  }
  // A template writes its own.
  request.add_special_tokens = body["add_special_tokens"].flag().value_or(!body["messages"]);
  return request;
}

DetokenizeRequest read_detokenize_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  DetokenizeRequest request;
  request.model = read_model(body);
  request.tokens = body["tokens"].token_ids();
  if (request.tokens.size() > max_detokenized_tokens) {
    body["tokens"].refuse(
        fmt::format("must be at most {} ids; send them in parts", max_detokenized_tokens));
  }
  return request;
}

}  // namespace shardlm::openai
