#include "serve/openai/logprobs.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "text/utf8.h"

namespace shardlm::openai {
namespace {

// JSON has no infinity. This is OpenAI's stand-in.
float finite(float logprob) {
  constexpr float least = -9999;
  return logprob > least ? logprob : least;
}

// Unlike a reply's text, these show special tokens.
std::string bytes_of(const Tokenizer& tokenizer, int32_t id) {
  return tokenizer.is_hidden(id) ? tokenizer.decode_with_special_tokens(std::array{id})
                                 : tokenizer.token_bytes(id, /*starts_text=*/false);
}

// Part of a character is spelled as OpenAI does it: bytes:\xf0\x9f
std::string name_of(const std::string& bytes) {
  if (valid_utf8_size(bytes) == bytes.size()) return bytes;
  std::string name = "bytes:";
  for (const unsigned char byte : bytes)
    name += fmt::format("\\x{:02x}", byte);
  return name;
}

Json chat_entry(const Tokenizer& tokenizer, int32_t id, float logprob) {
  const std::string bytes = bytes_of(tokenizer, id);
  return {{"token", name_of(bytes)},
          {"logprob", finite(logprob)},
          {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
}

}  // namespace

size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

std::vector<PlacedToken> place_prompt(const Tokenizer& tokenizer, std::string_view text,
                                      int32_t first_id, std::vector<ScoredToken> scores) {
  std::vector<PlacedToken> tokens{{.scored = {.id = first_id}, .is_scored = false}};
  for (ScoredToken& score : scores)
    tokens.push_back({.scored = std::move(score)});
  size_t offset = 0;
  for (PlacedToken& token : tokens) {
    token.offset = offset;
    const std::string bytes = bytes_of(tokenizer, token.scored.id);
    size_t size = std::min(bytes.size(), text.size());
    if (!text.starts_with(bytes)) {
      // The tokenizer added this token, or the space in front of it.
      if (tokenizer.is_hidden(token.scored.id)) continue;
      if (bytes.starts_with(' ') && text.starts_with(bytes.substr(1))) size = bytes.size() - 1;
    }
    offset += count_characters(text.substr(0, size));
    text.remove_prefix(size);
  }
  return tokens;
}

void ReplyTokens::push(ScoredToken token, std::string_view text) {
  const std::string bytes = tokenizer_.token_bytes(token.id, /*starts_text=*/false);
  held_.push_back({{std::move(token), offset_}, token_bytes_, token_bytes_ + bytes.size()});
  offset_ += count_characters(bytes);
  token_bytes_ += bytes.size();
  text_bytes_ += text.size();
  while (!held_.empty() && held_.front().end_byte <= text_bytes_)
    release_first();
  // A marker or a U+FFFD makes more text than its token has bytes.
  token_bytes_ = std::max(token_bytes_, text_bytes_);
}

void ReplyTokens::finish(bool met_stop_string) {
  while (!held_.empty() && (!met_stop_string || held_.front().begin_byte < text_bytes_)) {
    release_first();
  }
}

void ReplyTokens::release_first() {
  released_.push_back(std::move(held_.front().token));
  held_.pop_front();
}

Json chat_logprobs(const Tokenizer& tokenizer, std::span<const PlacedToken> tokens) {
  Json content = Json::array();
  for (const PlacedToken& token : tokens) {
    Json top = Json::array();
    for (const auto [id, logprob] : token.scored.top) {
      top.push_back(chat_entry(tokenizer, id, logprob));
    }
    content.push_back(chat_entry(tokenizer, token.scored.id, token.scored.logprob));
    content.back()["top_logprobs"] = std::move(top);
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

Json completion_logprobs(const Tokenizer& tokenizer, std::span<const PlacedToken> tokens) {
  Json names = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  Json offsets = Json::array();
  for (const auto& [scored, offset, is_scored] : tokens) {
    const std::string name = name_of(bytes_of(tokenizer, scored.id));
    names.push_back(name);
    offsets.push_back(offset);
    logprobs.push_back(is_scored ? Json(finite(scored.logprob)) : Json());
    Json& top = tops.emplace_back();
    if (!is_scored) continue;
    // Of tokens with one name, the likeliest stays. The chosen one is always there.
    for (const auto [id, logprob] : scored.top) {
      top.emplace(name_of(bytes_of(tokenizer, id)), finite(logprob));
    }
    top.emplace(name, finite(scored.logprob));
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

}  // namespace shardlm::openai
