#include "serve/openai/unsupported.h"

#include <fmt/format.h>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

namespace shardlm::openai {
namespace {

struct Unsupported {
  std::string_view name;
  // The JSON of the value that is as good as none. So is an empty string, list or object.
  std::string_view neutral = "null";
  std::string_view remedy = "leave it out";
};

constexpr std::string_view use_format = "use response_format";

constexpr auto in_rendering = std::to_array<Unsupported>({
    {"chat_template"},
    {"continue_final_message", "false"},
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
    {"thinking_token_budget", "null", use_effort},
});

constexpr std::string_view use_chat = "use /v1/chat/completions";

constexpr auto in_completions = std::to_array<Unsupported>({
    {"messages", "null", use_chat},
    {"tools", "null", use_chat},
    {"top_logprobs", "0", "give the number as logprobs"},
});

void refuse_any(const Field& body, std::span<const Unsupported> fields) {
  for (const auto& [name, neutral, remedy] : fields) {
    const Field field = body[name];
    if (!field) continue;
    const Json& value = *field.json();
    if (value.empty() || value == Json("") || value == parse_json(neutral, name)) continue;
    field.refuse(fmt::format("is not supported; {}", remedy), "unsupported_parameter");
  }
}

}  // namespace

void refuse_unsupported_rendering(const Field& body) {
  refuse_any(body, in_rendering);
}

void refuse_unsupported(const Field& body, Route route) {
  refuse_unsupported_rendering(body);
  refuse_any(body, everywhere);
  refuse_any(body, route == Route::chat ? std::span<const Unsupported>(in_chat) : in_completions);
  // Even an empty object turns this on.
  if (const Field search = body["web_search_options"]) {
    search.refuse("is not supported; leave it out", "unsupported_parameter");
  }
}

}  // namespace shardlm::openai
