// Reads call:NAME{KEY:VALUE,...}, and writes its arguments as JSON. Gemma 4's notation is JSON with
// bare keys, and with strings that stand unescaped between two quote tokens. JSON's own strings are
// read too, as the grammar falls back on JSON for some parts of a schema.
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/files/characters.h"
#include "formats/json/json_file.h"
#include "text/tools/call_reader.h"

namespace shardlm {
namespace {

std::string bare_word_as_json(std::string_view word) {
  // The first templates write null as Python does.
  if (word == "None") return "null";
  return Json::accept(word) ? std::string(word) : '"' + escaped_for_json(word) + '"';
}

class GemmaCallReader final : public CallReader {
 public:
  explicit GemmaCallReader(std::span<const Tool> tools) : tools_(tools) {}

  std::optional<std::string> read(char byte, std::vector<ReplyPiece>& pieces) override {
    const bool fits = started() ? read_arguments(byte) : read_head(byte, pieces);
    add_piece(pieces, ReplyPiece::Kind::arguments, std::exchange(json_, {}));
    if (!fits) return (within_ == Within::opening_quote ? held_ : "") + byte;
    return has_arguments() ? std::optional<std::string>("") : std::nullopt;
  }

  void cut_short(std::vector<ReplyPiece>& pieces) override {
    if (within_ == Within::opening_quote) return;
    add_piece(pieces, ReplyPiece::Kind::arguments,
              within_ == Within::text ? escaped_for_json(held_) : held_);
  }

  bool started() const override { return next_ != Next::head; }
  bool has_arguments() const override { return started() && closers_.empty(); }

 private:
  enum class Next : uint8_t { head, key, colon, value, comma };
  // What kind of key or value is under way.
  enum class Within : uint8_t { nothing, word, opening_quote, text, json_text };

  // These return whether the byte fits.
  bool read_head(char byte, std::vector<ReplyPiece>& pieces) {
    if (held_.empty() && is_white_space(byte)) return true;
    held_ += byte;
    bool may_match = false;
    for (const Tool& tool : tools_) {
      const std::string head = gemma_call_head(tool);
      may_match = may_match || head.starts_with(held_);
      if (head != held_) continue;
      add_piece(pieces, ReplyPiece::Kind::call, tool.name);
      held_.clear();
      open('{');
      break;
    }
    return may_match;
  }

  bool read_arguments(char byte) {
    switch (within_) {
      case Within::nothing:
        return read_sign(byte);
      case Within::word:
        return read_word(byte);
      case Within::opening_quote:
        return read_opening_quote(byte);
      case Within::text:
        read_text(byte);
        break;
      case Within::json_text:
        read_json_text(byte);
        break;
    }
    return true;
  }

  bool read_sign(char byte) {
    if (is_white_space(byte)) return true;
    if (next_ == Next::colon) {
      if (byte != ':') return false;
      json_ += ": ";
      next_ = Next::value;
      return true;
    }
    if (byte == closers_.back() && (next_ != Next::value || byte == ']')) {
      json_ += byte;
      closers_.pop_back();
      separator_ = {};
      next_ = Next::comma;
      return true;
    }
    if (next_ != Next::comma) return begin_item(byte);
    if (byte != ',') return false;
    separator_ = ", ";
    next_ = closers_.back() == '}' ? Next::key : Next::value;
    return true;
  }

  bool begin_item(char byte) {
    const bool opens = next_ == Next::value && (byte == '{' || byte == '[');
    if (!opens && std::string_view(":,{}[]").find(byte) != std::string_view::npos) return false;
    json_ += std::exchange(separator_, {});
    if (opens) {
      open(byte);
      return true;
    }
    held_ = byte;
    within_ = byte == '"' ? Within::json_text : Within::word;
    if (byte == gemma_quote.front()) within_ = Within::opening_quote;
    return true;
  }

  bool read_word(char byte) {
    const std::string_view ends = next_ == Next::key ? ":,{}[]<" : ",}]<";
    if (ends.find(byte) == std::string_view::npos) {
      held_ += byte;
      return true;
    }
    const std::string_view word = trim(held_);
    end_item(next_ == Next::key ? '"' + escaped_for_json(word) + '"' : bare_word_as_json(word));
    return read_sign(byte);
  }

  bool read_opening_quote(char byte) {
    if (byte != gemma_quote[held_.size()]) return false;
    held_ += byte;
    if (held_ != gemma_quote) return true;
    held_.clear();
    json_ += '"';
    within_ = Within::text;
    return true;
  }

  void read_text(char byte) {
    held_ += byte;
    for (; !gemma_quote.starts_with(held_); held_.erase(0, 1))
      json_ += escaped_for_json(held_.substr(0, 1));
    if (held_ == gemma_quote) end_item("\"");
  }

  void read_json_text(char byte) {
    held_ += byte;
    if (byte == '"' && !is_escaped_) end_item(repaired_json(held_));
    is_escaped_ = !is_escaped_ && byte == '\\';
  }

  void open(char bracket) {
    json_ += bracket;
    closers_ += bracket == '{' ? '}' : ']';
    next_ = bracket == '{' ? Next::key : Next::value;
  }

  void end_item(std::string_view json) {
    json_ += json;
    held_.clear();
    within_ = Within::nothing;
    next_ = next_ == Next::key ? Next::colon : Next::comma;
  }

  std::span<const Tool> tools_;
  Next next_ = Next::head;
  Within within_ = Within::nothing;
  std::string held_;     // what cannot be written as JSON yet
  std::string json_;     // what the latest byte has made ready
  std::string closers_;  // of the brackets that are open
  // It waits for the next item, so that a comma before a closing bracket is dropped.
  std::string_view separator_;
  bool is_escaped_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_gemma_call_reader(std::span<const Tool> tools) {
  return std::make_unique<GemmaCallReader>(tools);
}

}  // namespace shardlm
