// Reads the bodies of requests. Each reader depends on nothing but the bytes that it is given, and
// throws InputError for those that are no such request.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/json/json_file.h"
#include "infer/sample/sampling.h"
#include "text/chat/chat_format.h"

namespace shardlm::openai {

// Of one request: n times its prompts.
constexpr int64_t max_choices = 128;
constexpr size_t max_stop_strings = 64;
constexpr size_t max_stop_bytes = 1024;
constexpr size_t max_salt_bytes = 1024;
constexpr size_t max_biased_tokens = 4096;
constexpr size_t max_detokenized_tokens = 1 << 17;

enum class Route : uint8_t { chat, completions };

// What is unset is left to the model's generation config.
struct ReplyOptions {
  int64_t n = 1;
  std::optional<int64_t> max_tokens;
  std::optional<float> temperature;
  std::optional<int64_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<LogitBias> logit_bias;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop_strings;
  bool ignore_eos = false;
  // The text of a JSON schema.
  std::optional<std::string> schema;
  // Set if log-probabilities are wanted.
  std::optional<int64_t> top_logprobs;
  // Empty if there is none.
  std::string cache_salt;
  bool stream = false;
  bool stream_usage = false;
};

struct Conversation {
  // Owns what the inputs point to.
  std::shared_ptr<const Json> body;
  ChatInputs inputs;
};

// In each request, `model` is empty if it names none.
struct ChatRequest {
  std::string model;
  Conversation conversation;
  ReplyOptions reply;
};

using Prompt = std::variant<std::string, std::vector<int32_t>>;

struct CompletionRequest {
  std::string model;
  std::vector<Prompt> prompts;
  bool add_special_tokens = true;
  bool echo = false;
  ReplyOptions reply;
};

struct TokenizeRequest {
  std::string model;
  std::variant<std::string, Conversation> input;
  bool add_special_tokens = true;
};

struct DetokenizeRequest {
  std::string model;
  std::vector<int32_t> tokens;
};

ChatRequest read_chat_request(std::string_view bytes);
CompletionRequest read_completion_request(std::string_view bytes);
TokenizeRequest read_tokenize_request(std::string_view bytes);
DetokenizeRequest read_detokenize_request(std::string_view bytes);

}  // namespace shardlm::openai
