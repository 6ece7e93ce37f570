#include "text/row_encoder.h"

#include <algorithm>
#include <span>
#include <string>

#include "base/error.h"
#include "base/integers.h"
#include "formats/characters.h"
#include "formats/generation_config.h"
#include "text/end_tokens.h"
#include "text/reply_spans.h"

namespace shardlm {
namespace {

// A word that is a token of its own in any vocabulary.
constexpr std::string_view any_word = "a";

std::optional<int32_t> find_eos_id(const std::filesystem::path& folder,
                                   const Tokenizer& tokenizer) {
  if (const auto eos = find_tokenizer_eos(folder, tokenizer)) return eos;
  const std::vector<int32_t> ids = read_generation_config(folder).eos_ids;
  return ids.empty() ? std::nullopt : std::optional(ids.front());
}

std::vector<int32_t> find_leading_ids(const Tokenizer& tokenizer) {
  std::vector<int32_t> ids;
  for (const LocatedToken& token : tokenizer.locate(any_word, true, 16)) {
    if (token.end > 0) break;
    ids.push_back(token.id);
  }
  return ids;
}

// A token is learned if any of its bytes is in a span, as a space that joins a reply's first word.
std::vector<TrainingToken> learn_spans(std::span<const LocatedToken> tokens,
                                       std::span<const Range> spans) {
  std::vector<TrainingToken> result;
  result.reserve(tokens.size() + 1);
  for (const LocatedToken& token : tokens) {
    // Some tokenizers give a token of spaces no bytes, at their end.
    const int64_t begin = std::min<int64_t>(token.begin, int64_t{token.end} - 1);
    while (!spans.empty() && (spans.front().empty() || spans.front().end <= begin)) {
      spans = spans.subspan(1);
    }
    result.push_back(
        {.id = token.id, .is_learned = !spans.empty() && spans.front().begin < token.end});
  }
  return result;
}

}  // namespace

RowEncoder::RowEncoder(const std::filesystem::path& folder,
                       const std::optional<std::filesystem::path>& template_file)
    : folder_(folder),
      tokenizer_(folder),
      eos_id_(find_eos_id(folder, tokenizer_)),
      leading_ids_(find_leading_ids(tokenizer_)) {
  if (template_file || has_chat_template(folder)) {
    template_.emplace(folder, template_file, TemplateClock::stopped);
  }
}

std::vector<TrainingToken> RowEncoder::encode(const TextRow& row, size_t count) const {
  const std::string text = row.prompt + row.completion;
  const Range completion{std::ssize(row.prompt), std::ssize(text)};
  std::vector<TrainingToken> tokens =
      learn_spans(tokenizer_.locate(text, /*add_special_tokens=*/true, count + leading_ids_.size()),
                  std::span(&completion, 1));

  // A text that was rendered beforehand may spell out its own BOS and EOS.
  const auto leading = std::ssize(leading_ids_);
  const auto after_leading = std::span(tokens).subspan(std::min(leading, std::ssize(tokens)));
  if (std::ranges::equal(after_leading.first(std::min(leading, std::ssize(after_leading))),
                         leading_ids_, {}, &TrainingToken::id)) {
    tokens.erase(tokens.begin(), tokens.begin() + leading);
  }
  if (tokens.empty() || tokens.back().id != eos_id()) tokens.push_back({.id = eos_id()});
  tokens.back().is_learned = true;
  tokens.resize(std::min(count, tokens.size()));
  return tokens;
}

std::vector<TrainingToken> RowEncoder::encode(const ChatRow& row, size_t count) const {
  if (!template_) {
    if (row.as_text) return encode(*row.as_text, count);
    throw InputError(
        "a conversation needs a chat template, and this model has none. Give one with "
        "--chat-template FILE, or use rows of \"prompt\" and \"completion\" strings");
  }
  const std::string text =
      template_->render(*row.messages, RenderOptions{.tools = row.tools.get()});
  const auto tokens = tokenizer_.locate(text, /*add_special_tokens=*/false, count);
  if (tokens.empty()) throw InputError("the chat template writes nothing for these messages");
  return learn_spans(tokens,
                     find_reply_spans(*template_, tokenizer_, row, text, tokens.back().end));
}

std::vector<int32_t> RowEncoder::encode_piece(std::string_view piece, bool is_first) const {
  if (is_first || !is_white_space(piece.front())) return tokenizer_.encode(piece, false);
  // Some tokenizers put a space in front of a text, so the piece must not start one.
  std::vector<int32_t> ids = tokenizer_.encode(std::string(any_word).append(piece), false);
  const std::vector<int32_t> word = tokenizer_.encode(any_word, false);
  const auto [after_word, unmatched] = std::ranges::mismatch(ids, word);
  if (unmatched != word.end()) return tokenizer_.encode(piece, false);
  ids.erase(ids.begin(), after_word);
  return ids;
}

int32_t RowEncoder::eos_id() const {
  if (!eos_id_) {
    throw InputError(R"({}: names no token to end a text with; set its "eos_token")",
                     (folder_ / "tokenizer_config.json").string());
  }
  return *eos_id_;
}

}  // namespace shardlm
