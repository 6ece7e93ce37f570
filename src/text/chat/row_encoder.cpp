#include "text/chat/row_encoder.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "formats/chat_template_file.h"
#include "formats/files/characters.h"
#include "formats/generation_config.h"
#include "formats/json/json_member.h"
#include "text/chat/reply_spans.h"
#include "text/chat/template_check.h"
#include "text/chat/template_dialect.h"
#include "text/tokenizer/end_tokens.h"
#include "text/tokenizer/settings.h"

namespace shardlm {
namespace {

// A word that is a token of its own in any vocabulary.
constexpr std::string_view any_word = "a";

std::optional<int32_t> find_eos_id(const TextFiles& files, const Tokenizer& tokenizer) {
  if (const auto eos = find_tokenizer_eos(files.settings_folder, tokenizer)) return eos;
  const std::vector<int32_t> ids = read_generation_config(files.generation_folder).eos_ids;
  return ids.empty() ? std::nullopt : std::optional(ids.front());
}

// An adapter's folder usually has a copy of the model's.
bool has_other_template(const std::filesystem::path& adapter, const std::filesystem::path& model) {
  const auto own = find_chat_template(adapter);
  if (!own) return false;
  const auto models = find_chat_template(model);
  return !models || read_chat_template(*own) != read_chat_template(*models);
}

bool is_eos_also_bos(const std::filesystem::path& folder) {
  const TokenizerSettings settings(folder);
  const auto spelling = [&](const char* name) {
    return member_or_null(member_or_null(settings.named_tokens, name), "content");
  };
  return spelling("bos_token") == spelling("eos_token");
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

// Some way past the first `count` tokens of a text. For a short one it is not worth finding.
size_t bytes_of_first(const Tokenizer& tokenizer, std::string_view text, size_t count) {
  if (text.size() / 4 <= count) return std::string_view::npos;
  const size_t more = count + 64;
  const std::vector<LocatedToken> tokens = tokenizer.locate(text, false, more);
  return tokens.size() < more ? std::string_view::npos : tokens.back().end;
}

void learn_after_prompt(std::span<const TrainingToken> prompt, std::array<EncodedRow, 2>& rows) {
  size_t shared = prompt.size();
  for (const EncodedRow& row : rows) {
    const auto differs =
        std::ranges::mismatch(prompt, row.tokens, {}, &TrainingToken::id, &TrainingToken::id);
    shared = std::min<size_t>(shared, differs.in1 - prompt.begin());
  }
  for (EncodedRow& row : rows) {
    for (size_t index = 0; index < row.tokens.size(); ++index)
      row.tokens[index].is_learned = index >= shared;
  }
}

[[noreturn]] void refuse_without_template() {
  throw InputError(
      "a conversation needs a chat template, and this model has none. Give one with "
      "--chat-template FILE, or use rows of \"prompt\" and \"completion\" strings");
}

// Gemma 4 thinks only where its prompt says so, so that is the prompt of a row with reasoning.
ChatTemplate template_for(const ChatWriter& writer, std::span<const ChatRow> rows) {
  const ChatTemplate& chat = writer.chat_template();
  const auto has_thought = [](const Json& message) {
    return message["role"] == "assistant" && !reasoning_of(message).empty();
  };
  const auto thinks = [&](const ChatRow& row) {
    return std::ranges::any_of(writer.fit(*row.messages), has_thought);
  };
  return writes_gemma4(chat) && std::ranges::any_of(rows, thinks) ? chat.with_thinking() : chat;
}

}  // namespace

RowEncoder::RowEncoder(const std::filesystem::path& folder,
                       const std::optional<std::filesystem::path>& template_file, bool is_raw,
                       const std::optional<std::filesystem::path>& adapter_folder)
    : RowEncoder(find_text_files(folder, adapter_folder, template_file),
                 template_file || (adapter_folder && has_other_template(*adapter_folder, folder)),
                 is_raw) {}

RowEncoder::RowEncoder(const TextFiles& files, bool has_new_template, bool is_raw)
    : folder_(files.settings_folder),
      tokenizer_(files.open_tokenizer()),
      is_raw_(is_raw),
      has_new_template_(has_new_template),
      is_eos_also_bos_(is_eos_also_bos(files.settings_folder)),
      eos_id_(find_eos_id(files, tokenizer_)),
      leading_ids_(find_leading_ids(tokenizer_)) {
  if (files.find_template())
    writer_.emplace(tokenizer_, files.open_template(TemplateClock::stopped));
  controls_ = writer_ ? writer_->controls() : ControlTokens(tokenizer_, nullptr);
}

bool RowEncoder::is_raw(std::string_view start) const {
  start = trim_start(start);
  return is_raw_ ||
         (controls_.is_at_start_of(start) && (is_eos_also_bos_ || !start.starts_with(eos_text())));
}

std::string RowEncoder::eos_text() const {
  return tokenizer_.decode_with_special_tokens(std::array{eos_id()});
}

std::vector<uint32_t> RowEncoder::literal_in(const TextRow& row, std::string_view text) const {
  // A BOS at the start and an EOS at the end are those that the row would get anyway.
  const std::string bos = tokenizer_.decode_with_special_tokens(leading_ids_);
  const std::string eos = eos_text();
  text = trim_end(text);
  if (text.ends_with(eos)) text.remove_suffix(eos.size());
  std::vector<uint32_t> literal =
      controls_.find_in(text, row.prompt.empty() ? std::string_view::npos : row.prompt.size());
  if (text.starts_with(bos)) {
    literal.erase(literal.begin(), std::ranges::lower_bound(literal, bos.size()));
  }
  return literal;
}

// A text that was rendered beforehand may spell out its own BOS.
void RowEncoder::drop_repeated_bos(std::vector<TrainingToken>& tokens) const {
  const auto leading = std::ssize(leading_ids_);
  const auto after_leading = std::span(tokens).subspan(std::min(leading, std::ssize(tokens)));
  if (std::ranges::equal(after_leading.first(std::min(leading, std::ssize(after_leading))),
                         leading_ids_, {}, &TrainingToken::id)) {
    tokens.erase(tokens.begin(), tokens.begin() + leading);
  }
}

EncodedRow RowEncoder::encode(const TextRow& row, size_t count, bool is_raw) const {
  const std::string text = row.prompt + row.completion;
  const Range completion{std::ssize(row.prompt), std::ssize(text)};
  const std::vector<uint32_t> literal = is_raw ? std::vector<uint32_t>() : literal_in(row, text);
  std::vector<TrainingToken> tokens = learn_spans(
      tokenizer_.locate(text, /*add_special_tokens=*/true, count + leading_ids_.size(), literal),
      std::span(&completion, 1));
  drop_repeated_bos(tokens);
  if (tokens.empty() || tokens.back().id != eos_id()) tokens.push_back({.id = eos_id()});
  tokens.back().is_learned = true;
  tokens.resize(std::min(count, tokens.size()));
  return {std::move(tokens), !literal.empty()};
}

std::vector<EncodedRow> RowEncoder::encode(const ChatRow& row, size_t count) const {
  if (!writer_) {
    if (row.as_text) return {encode(*row.as_text, count, is_raw_)};
    refuse_without_template();
  }
  return encode(row, template_for(*writer_, {&row, 1}), count);
}

std::vector<EncodedRow> RowEncoder::encode(const ChatRow& row, const ChatTemplate& chat,
                                           size_t count) const {
  Json given = {{"messages", writer_->fit(*row.messages)}};
  if (row.tools) given["tools"] = *row.tools;

  // A model knows where its own template's turns end, but has to be taught to stop in a new one.
  const std::string missing_end = has_new_template_ && eos_id_ ? eos_text() : "";

  // Disguises change no offset, so the first layout serves.
  std::vector<LearnedText> layout;
  size_t limit = 0;
  const GuardedText all = controls_.guard(given, [&](const Json& variables) {
    const Json* tools = find_member(variables, "tools");
    const std::string whole = chat.render(variables["messages"], RenderOptions{.tools = tools});
    if (layout.empty()) limit = bytes_of_first(tokenizer_, whole, count);
    std::vector<LearnedText> texts =
        lay_out_replies(chat, tokenizer_, variables["messages"], tools, whole, limit, missing_end);
    std::string joined;
    for (const LearnedText& text : texts)
      joined += text.text;
    if (layout.empty()) layout = std::move(texts);
    return joined;
  });

  std::vector<EncodedRow> rows;
  size_t start = 0;
  for (const auto& [disguised, spans] : layout) {
    std::vector<uint32_t> literal;
    for (const uint32_t offset : all.literal) {
      if (offset >= start && offset - start < disguised.size()) literal.push_back(offset - start);
    }
    const auto tokens =
        tokenizer_.locate(std::string_view(all.text).substr(start, disguised.size()),
                          /*add_special_tokens=*/false, count, literal);
    if (tokens.empty()) throw InputError("the chat template writes nothing for these messages");
    rows.push_back({learn_spans(tokens, spans), !literal.empty()});
    start += disguised.size();
  }
  return rows;
}

std::array<EncodedRow, 2> RowEncoder::encode(const TextPair& pair, size_t count) const {
  const bool is_rendered = is_raw(pair.prompt);
  const TextRow chosen{pair.prompt, pair.completions[0]};
  std::array rows{encode(chosen, count, is_rendered),
                  encode(TextRow{pair.prompt, pair.completions[1]}, count, is_rendered)};

  std::vector<uint32_t> literal;
  if (!is_rendered) literal = literal_in(chosen, chosen.prompt + chosen.completion);
  literal.erase(std::ranges::lower_bound(literal, pair.prompt.size()), literal.end());
  std::vector<TrainingToken> prompt =
      learn_spans(tokenizer_.locate(pair.prompt, /*add_special_tokens=*/true,
                                    count + leading_ids_.size(), literal),
                  {});
  drop_repeated_bos(prompt);
  learn_after_prompt(prompt, rows);
  return rows;
}

std::array<EncodedRow, 2> RowEncoder::encode(const ChatPair& pair, size_t count) const {
  if (!writer_) refuse_without_template();
  const ChatTemplate chat = template_for(*writer_, pair.sides);
  // The last row of a conversation has all of its turns.
  std::array rows{encode(pair.sides[0], chat, count).back(),
                  encode(pair.sides[1], chat, count).back()};

  const ChatRow& chosen = pair.sides[0];
  Json given = {{"messages", writer_->fit(first_messages(*chosen.messages, pair.prompt_messages))}};
  if (chosen.tools) given["tools"] = *chosen.tools;
  const GuardedText prompt = controls_.guard(given, [&](const Json& variables) {
    return chat.render(
        variables["messages"],
        RenderOptions{.add_generation_prompt = true, .tools = find_member(variables, "tools")});
  });
  learn_after_prompt(
      learn_spans(
          tokenizer_.locate(prompt.text, /*add_special_tokens=*/false, count, prompt.literal), {}),
      rows);
  return rows;
}

EncodedRow RowEncoder::encode_piece(std::string_view piece, bool is_first, bool is_raw) const {
  EncodedRow row;
  const auto ids_of = [&](std::string_view text) {
    const std::vector<uint32_t> literal =
        is_raw ? std::vector<uint32_t>() : controls_.find_in(text);
    row.spells_control_token = !literal.empty();
    return tokenizer_.encode(text, /*add_special_tokens=*/false, literal);
  };
  // Some tokenizers put a space in front of a text, so a later piece must not start one.
  const std::string_view word = is_first || !is_white_space(piece.front()) ? "" : any_word;
  const std::vector<int32_t> word_ids = tokenizer_.encode(word, /*add_special_tokens=*/false);
  std::vector<int32_t> ids = ids_of(std::string(word).append(piece));
  const auto [after_word, unmatched] = std::ranges::mismatch(ids, word_ids);
  if (unmatched == word_ids.end()) {
    ids.erase(ids.begin(), after_word);
  } else {
    ids = ids_of(piece);
  }
  for (const int32_t id : ids)
    row.tokens.push_back({.id = id, .is_learned = true});
  return row;
}

int32_t RowEncoder::eos_id() const {
  if (!eos_id_) {
    throw InputError(R"({}: names no token to end a text with; set its "eos_token")",
                     (folder_ / "tokenizer_config.json").string());
  }
  return *eos_id_;
}

}  // namespace shardlm
