#include "serve/openai/requests.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <span>

#include "infer/request.h"
#include "serve/request_fields.h"

namespace shardlm::serve::openai {
namespace {

// Of one request: n times its prompts.
constexpr int64_t max_choices = 128;
constexpr size_t max_biased_tokens = 4096;
constexpr size_t max_detokenized_tokens = 1 << 17;

// OpenAI's, for /v1/completions alone.
constexpr int64_t default_completion_tokens = 16;

// A field of OpenAI's or another server's API that would change a reply, and that we lack.
struct Unsupported {
  std::string_view name;
  // The JSON of the value that is as good as none. So is an empty string, list or object.
  std::string_view neutral = "null";
  std::string_view remedy = "leave it out";
};

constexpr std::string_view use_format = "use response_format";

// These would change how `messages` are rendered.
constexpr auto in_rendering = std::to_array<Unsupported>({
    {"chat_template"},
    {"documents"},
    {"functions", "null", "use tools"},
});

constexpr auto everywhere = std::to_array<Unsupported>({
    // OpenAI's
    {"audio"},
    {"function_call", R"("none")", "use tool_choice"},
    {"max_output_tokens", "null", "use max_tokens"},
    {"modalities", R"(["text"])"},
    {"moderation"},
    {"suffix"},
    {"verbosity", R"("medium")"},
    // vLLM's and SGLang's
    {"allowed_token_ids", "null", "use logit_bias"},
    {"bad_words", "null", "use logit_bias"},
    {"ebnf", "null", use_format},
    {"guided_choice", "null", use_format},
    {"guided_grammar", "null", use_format},
    {"guided_json", "null", use_format},
    {"guided_regex", "null", use_format},
    {"include_stop_str_in_output", "false"},
    {"length_penalty", "1"},
    {"logits_processors"},
    {"min_tokens", "0"},
    {"prompt_embeds"},
    {"prompt_logprobs", "null", "use echo with logprobs in /v1/completions"},
    {"regex", "null", use_format},
    {"return_token_ids", "false"},
    {"return_tokens_as_token_ids", "false"},
    {"skip_special_tokens", "true"},
    {"stop_token_ids", "null", "use stop"},
    {"structured_outputs", "null", use_format},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "false"},
    // llama.cpp's and Ollama's
    {"dry_multiplier", "0"},
    {"dynatemp_range", "0"},
    {"format", "null", use_format},
    {"grammar", "null", use_format},
    {"json_schema", "null", use_format},
    {"lora"},
    {"mirostat", "0"},
    {"n_predict", "-1", "use max_tokens"},
    {"num_predict", "-1", "use max_tokens"},
    {"options", "null", "give each as a field of its own"},
    {"repeat_penalty", "1", "use repetition_penalty"},
    {"tfs_z", "1"},
    {"top_a", "0"},
    {"top_n_sigma", "-1"},
    {"typical_p", "1"},
    {"xtc_probability", "0"},
    // transformers'
    {"do_sample", "true", "use a temperature of 0"},
    {"max_new_tokens", "null", "use max_tokens"},
    {"min_length", "0"},
    {"no_repeat_ngram_size", "0"},
    {"num_beams", "1"},
    {"stop_sequences", "null", "use stop"},
});

constexpr std::string_view use_effort = "use reasoning_effort";

constexpr auto in_chat = std::to_array<Unsupported>({
    {"add_special_tokens", "false"},
    {"echo", "false"},
    // Other providers' ways to turn reasoning on or off
    {"enable_thinking", "null", use_effort},
    {"reasoning", "null", use_effort},
    {"think", "null", use_effort},
    {"thinking", "null", use_effort},
});

constexpr std::string_view use_chat = "use /v1/chat/completions";

constexpr auto in_completions = std::to_array<Unsupported>({
    {"continue_final_message", "false", use_chat},
    {"messages", "null", use_chat},
    {"thinking_token_budget", "-1", use_chat},
    {"tools", "null", use_chat},
    {"top_logprobs", "0", "give the number as logprobs"},
});

void refuse_any(const Field& body, std::span<const Unsupported> fields) {
  for (const auto& [name, neutral, remedy] : fields) {
    const Field field = body[name];
    if (!field) continue;
    const Json& value = *field.json();
    if (value.empty() || value == Json("") || value == parse_json(neutral, name)) continue;
    field.refuse(fmt::format("is not supported; {}", remedy), chat::ErrorKind::unsupported);
  }
}

void refuse_unsupported(const Field& body, bool is_chat) {
  refuse_any(body, in_rendering);
  refuse_any(body, everywhere);
  refuse_any(body, is_chat ? std::span<const Unsupported>(in_chat) : in_completions);
  // Even an empty object turns this on.
  if (const Field search = body["web_search_options"]) {
    search.refuse("is not supported; leave it out", chat::ErrorKind::unsupported);
  }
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
  return schema ? schema.object().dump() : std::string(any_object_schema);
}

std::optional<int64_t> read_max_tokens(const Field& body, int64_t least) {
  // llama.cpp's clients ask for no limit with -1.
  const Field field = body["max_tokens"];
  const auto older = field && *field.json() == -1 ? unbounded : field.integer({least, unbounded});
  const auto newer = body["max_completion_tokens"].integer({least, unbounded});
  return newer ? newer : older;
}

// All but the length and the log-probabilities, which each route has in its own way.
ReplyRequest read_reply_request(const Field& body, std::string model, chat::Input input) {
  chat::ReplyOptions options = read_common_options(body);
  options.choices = body["n"].integer({1, max_choices}).value_or(1);
  if (body["best_of"].integer({1, unbounded}).value_or(1) > options.choices) {
    body["best_of"].refuse("is not supported, unless it equals n", chat::ErrorKind::unsupported);
  }
  options.repetition_penalty = body["repetition_penalty"].number({0.01, 100});
  options.presence_penalty = body["presence_penalty"].number({-2, 2}).value_or(0);
  options.frequency_penalty = body["frequency_penalty"].number({-2, 2}).value_or(0);
  options.logit_bias = read_logit_bias(body["logit_bias"]);
  options.stop_strings = read_stop_strings(body["stop"]);
  options.ignore_eos = body["ignore_eos"].flag().value_or(false);
  options.schema = read_schema(body["response_format"]);
  return {.request = {std::move(input), std::move(options), std::move(model)},
          .stream = body["stream"].flag().value_or(false),
          .stream_usage = body["stream_options"]["include_usage"].flag().value_or(false),
          .stream_progress = body["return_progress"].flag().value_or(false)};
}

// transformers also takes the name of the field to continue.
Continued read_continued(const Field& field) {
  if (!field || *field.json() == false) return Continued::nothing;
  const Json& value = *field.json();
  if (value == true || value == "content") return Continued::content;
  if (value == "reasoning_content" || value == "reasoning") return Continued::thought;
  field.refuse(R"(must be true, false, "content" or "reasoning_content")");
}

chat::Conversation read_conversation(std::shared_ptr<const Json> json) {
  const Field body(*json);
  ChatInputs inputs;
  inputs.messages = body["messages"].required().json();
  inputs.tools = body["tools"].json();
  inputs.tool_choice = body["tool_choice"].json();
  inputs.chat_template_kwargs = body["chat_template_kwargs"].json();
  inputs.reasoning_effort = body["reasoning_effort"].text();
  inputs.parallel_tool_calls = body["parallel_tool_calls"].flag().value_or(true);
  inputs.continue_final_message = read_continued(body["continue_final_message"]);
  const bool continues = inputs.continue_final_message != Continued::nothing;
  inputs.add_generation_prompt = body["add_generation_prompt"].flag().value_or(!continues);
  if (continues && inputs.add_generation_prompt) {
    body["continue_final_message"].refuse("cannot go with add_generation_prompt");
  }
  return {std::move(inputs), std::move(json)};
}

}  // namespace

ReplyRequest read_chat_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  refuse_unsupported(body, /*is_chat=*/true);
  std::string model = read_model(body);
  ReplyRequest asked = read_reply_request(body, std::move(model), read_conversation(json));
  chat::ReplyOptions& options = asked.request.options;
  options.max_tokens = read_max_tokens(body, 1);
  // vLLM's clients ask for no limit with -1.
  const auto budget = body["thinking_token_budget"].integer({-1, unbounded});
  if (budget != -1) options.thought_budget = budget;

  const int64_t top = body["top_logprobs"].integer({0, max_top_logprobs}).value_or(0);
  if (body["logprobs"].flag().value_or(false)) {
    options.top_logprobs = top;
  } else if (top > 0) {
    body["top_logprobs"].refuse("needs logprobs to be true");
  }
  return asked;
}

ReplyRequest read_completion_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  refuse_unsupported(body, /*is_chat=*/false);
  std::string model = read_model(body);
  chat::RawPrompts raw{.prompts = read_prompts(body["prompt"], max_choices),
                       .add_special_tokens = body["add_special_tokens"].flag().value_or(true),
                       .echo = body["echo"].flag().value_or(false)};
  const int64_t prompts = std::ssize(raw.prompts);
  ReplyRequest asked = read_reply_request(body, std::move(model), std::move(raw));
  chat::ReplyOptions& options = asked.request.options;
  options.max_tokens = read_max_tokens(body, 0).value_or(default_completion_tokens);
  if (const Field logprobs = body["logprobs"]; logprobs && *logprobs.json() != false) {
    options.top_logprobs = logprobs.integer({0, max_top_logprobs});
  }
  if (options.choices * prompts > max_choices) {
    body["n"].refuse(fmt::format("times the number of prompts must be at most {}", max_choices));
  }
  return asked;
}

TokenizeRequest read_tokenize_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  TokenizeRequest request;
  request.model = read_model(body);
  if (body["messages"]) {
    refuse_any(body, in_rendering);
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

}  // namespace shardlm::serve::openai
