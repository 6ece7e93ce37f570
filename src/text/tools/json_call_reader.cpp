#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/files/characters.h"
#include "formats/json/json_file.h"
#include "text/tools/call_reader.h"

namespace shardlm {
namespace {

using Kind = ReplyPiece::Kind;

// An object with any other key is data.
constexpr std::array<std::string_view, 5> call_keys{"name", "arguments", "parameters", "type",
                                                    "id"};

// Finds the end of a JSON string, object or list, and repairs the strings in it.
class ValueScanner {
 public:
  // Whether this byte can be part of the value. A tag outside of a string shows a missing bracket.
  bool fits(char byte) const {
    if (in_string_) return true;
    return depth_ > 0 ? byte != '<' : byte == '"' || byte == '{' || byte == '[';
  }

  // Adds the byte to `json`, and returns whether the value ends with it.
  bool take(char byte, std::string& json) {
    add_repaired(byte, json);
    if (in_string_) {
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
    } else if (byte == '"') {
      in_string_ = true;
    } else if (byte == '{' || byte == '[') {
      ++depth_;
    } else if (byte == '}' || byte == ']') {
      --depth_;
    }
    return depth_ == 0 && !in_string_;
  }

 private:
  // Models write line ends raw, and escapes as Python or a regular expression has them.
  void add_repaired(char byte, std::string& json) const {
    constexpr std::string_view escapes = R"("\/bfnrtu)";
    if (escaped_ && escapes.find(byte) != std::string_view::npos) {
      json += {'\\', byte};
      return;
    }
    if (escaped_ && byte != '\'') json += R"(\\)";
    if (in_string_ && static_cast<unsigned char>(byte) < ' ') {
      json += escaped_for_json({&byte, 1});
    } else if (!in_string_ || byte != '\\') {
      json += byte;
    }
  }

  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// What a JSON string stands for, or nothing if the text is none.
std::string unquoted(const std::string& text) {
  if (!text.starts_with('"')) return {};
  const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_string() ? value.get<std::string>() : "";
}

class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(std::span<const Tool> tools, CallSyntax syntax) : tools_(tools), syntax_(syntax) {}

  std::optional<std::string> read(char byte, std::vector<ReplyPiece>& pieces) override {
    if (!(next_ == Next::key || next_ == Next::value ? read_item(byte, pieces) : read_sign(byte))) {
      return std::string(1, byte);
    }
    if (next_ != Next::nothing) return std::nullopt;
    // Without a marker, an object with only a name is more likely data than a call.
    if (!started_ && tool_ != nullptr && syntax_ != CallSyntax::bare_json) start("{}", pieces);
    return "";
  }

  void cut_short(std::vector<ReplyPiece>& /*pieces*/) override {}

  bool started() const override { return started_; }
  bool has_arguments() const override { return started_ && !streaming_; }

 private:
  enum class Next : uint8_t { brace, key, colon, value, comma, nothing };

  // These return whether the byte fits.
  bool read_sign(char byte) {
    if (is_white_space(byte)) return true;
    if (next_ == Next::brace && byte == '[') return is_listed(syntax_);
    if ((next_ == Next::brace && byte == '{') || (next_ == Next::comma && byte == ',')) {
      next_ = Next::key;
    } else if (next_ == Next::colon && byte == ':') {
      next_ = Next::value;
    } else if (next_ == Next::comma && byte == '}') {
      next_ = Next::nothing;
    } else {
      return false;
    }
    return true;
  }

  bool read_item(char byte, std::vector<ReplyPiece>& pieces) {
    const bool is_first = item_.empty() && !streaming_;
    if (is_first && is_white_space(byte)) return true;
    if (!scanner_.fits(byte)) return false;
    if (is_first && byte == '{' && at_arguments() && tool_ != nullptr && !started_) {
      start("", pieces);
      streaming_ = true;
    }
    const bool ends = scanner_.take(byte, item_);
    if (streaming_) add_piece(pieces, Kind::arguments, std::exchange(item_, {}));
    if (!ends) return true;

    streaming_ = false;
    const std::string item = std::exchange(item_, {});
    if (next_ == Next::value) return end_value(item, pieces);
    key_ = unquoted(item);
    next_ = Next::colon;
    return started_ || std::ranges::find(call_keys, key_) != call_keys.end();
  }

  bool end_value(const std::string& value, std::vector<ReplyPiece>& pieces) {
    const bool is_arguments = at_arguments();
    next_ = Next::comma;
    if (started_) return true;
    if (key_ == "name") {
      tool_ = find_tool(tools_, unquoted(value));
      if (tool_ == nullptr) return false;
    } else if (is_arguments) {
      // Some models quote the object, as the API does.
      early_arguments_ = value.starts_with('{') ? value : repaired_json(unquoted(value));
      if (!early_arguments_.starts_with('{')) return false;
    }
    if (tool_ != nullptr && !early_arguments_.empty()) start(early_arguments_, pieces);
    return true;
  }

  bool at_arguments() const {
    return next_ == Next::value && (key_ == "arguments" || key_ == "parameters");
  }

  void start(std::string_view arguments, std::vector<ReplyPiece>& pieces) {
    started_ = true;
    add_piece(pieces, Kind::call, tool_->name);
    add_piece(pieces, Kind::arguments, arguments);
  }

  std::span<const Tool> tools_;
  CallSyntax syntax_;
  Next next_ = Next::brace;
  ValueScanner scanner_;
  std::string item_;  // the key or value so far, unless it is streamed
  std::string key_;
  std::string early_arguments_;
  const Tool* tool_ = nullptr;
  bool started_ = false;
  bool streaming_ = false;
};

// NAME[ARGS]{...}, with or without a [CALL_ID] and its letters and digits after the name.
class NamedCallReader final : public CallReader {
 public:
  explicit NamedCallReader(std::span<const Tool> tools) : tools_(tools) {}
  explicit NamedCallReader(const Tool* named) : tool_(named) {}

  std::optional<std::string> read(char byte, std::vector<ReplyPiece>& pieces) override {
    if (!(tool_ == nullptr ? read_head(byte) : read_arguments(byte, pieces))) {
      return std::string(1, byte);
    }
    return has_ended_ ? std::optional<std::string>("") : std::nullopt;
  }

  void cut_short(std::vector<ReplyPiece>& /*pieces*/) override {}

  bool started() const override { return started_; }
  bool has_arguments() const override { return has_ended_; }

 private:
  // These return whether the byte fits.
  bool read_head(char byte) {
    head_ += byte;
    return std::ranges::any_of(tools_, [&](const Tool& tool) {
      std::string_view rest = head_;
      if (!rest.starts_with(tool.name)) return tool.name.starts_with(rest);
      rest.remove_prefix(tool.name.size());
      if (call_id_begin.starts_with(rest)) return true;
      if (rest.starts_with(call_id_begin)) {
        rest.remove_prefix(call_id_begin.size());
        while (!rest.empty() && std::isalnum(static_cast<unsigned char>(rest.front())) != 0)
          rest.remove_prefix(1);
      }
      if (rest == arguments_begin) tool_ = &tool;
      return arguments_begin.starts_with(rest);
    });
  }

  bool read_arguments(char byte, std::vector<ReplyPiece>& pieces) {
    if (!started_) {
      if (byte != '{') return is_white_space(byte);
      started_ = true;
      add_piece(pieces, Kind::call, tool_->name);
    }
    if (!scanner_.fits(byte)) return false;
    std::string json;
    has_ended_ = scanner_.take(byte, json);
    add_piece(pieces, Kind::arguments, json);
    return true;
  }

  std::span<const Tool> tools_;
  std::string head_;
  const Tool* tool_ = nullptr;
  ValueScanner scanner_;
  bool started_ = false;
  bool has_ended_ = false;
};

// NAME(KEY=VALUE, ...), where each value is JSON.
class PythonCallReader final : public CallReader {
 public:
  explicit PythonCallReader(std::span<const Tool> tools) : tools_(tools) {}

  std::optional<std::string> read(char byte, std::vector<ReplyPiece>& pieces) override {
    std::string json;
    const bool fits = started() ? read_arguments(byte, json) : read_name(byte, json, pieces);
    add_piece(pieces, Kind::arguments, json);
    if (!fits) return std::string(1, byte);
    return has_arguments() ? std::optional<std::string>("") : std::nullopt;
  }

  void cut_short(std::vector<ReplyPiece>& /*pieces*/) override {}

  bool started() const override { return next_ != Next::name; }
  bool has_arguments() const override { return next_ == Next::nothing; }

 private:
  // A value is `nested` if it has quotes or brackets, and `plain` is any other or what follows one.
  enum class Next : uint8_t { name, key, value, nested, plain, nothing };

  // These return whether the byte fits.
  bool read_name(char byte, std::string& json, std::vector<ReplyPiece>& pieces) {
    if (word_.empty() && is_white_space(byte)) return true;
    if (byte == '(' && find_tool(tools_, word_) != nullptr) {
      add_piece(pieces, Kind::call, std::exchange(word_, {}));
      json = "{";
      next_ = Next::key;
      return true;
    }
    word_ += byte;
    return std::ranges::any_of(tools_,
                               [&](const Tool& tool) { return tool.name.starts_with(word_); });
  }

  bool read_arguments(char byte, std::string& json) {
    if (next_ == Next::value && !is_white_space(byte)) {
      next_ = scanner_.fits(byte) ? Next::nested : Next::plain;
    }
    if (next_ == Next::nested) {
      if (!scanner_.fits(byte)) return false;
      if (scanner_.take(byte, json)) next_ = Next::plain;
      return true;
    }
    if (byte == '<') return false;
    if (word_.empty() && is_white_space(byte)) return true;
    if (word_.empty() && byte == ')') {
      json = "}";
      next_ = Next::nothing;
    } else if (next_ == Next::plain && byte == ',') {
      next_ = Next::key;
    } else if (next_ == Next::plain) {
      json = byte;
    } else if (byte == '=') {
      json = std::exchange(separator_, ", ") + '"' + escaped_for_json(word_) + "\": ";
      word_.clear();
      next_ = Next::value;
    } else {
      word_ += byte;
    }
    return true;
  }

  std::span<const Tool> tools_;
  Next next_ = Next::name;
  std::string word_;  // the name or a key so far
  std::string separator_;
  ValueScanner scanner_;
};

}  // namespace

std::string repaired_json(std::string_view text) {
  ValueScanner scanner;
  std::string json;
  for (const char byte : text)
    scanner.take(byte, json);
  return json;
}

std::unique_ptr<CallReader> make_named_call_reader(std::span<const Tool> tools) {
  return std::make_unique<NamedCallReader>(tools);
}

std::unique_ptr<CallReader> make_arguments_reader(const Tool& tool) {
  return std::make_unique<NamedCallReader>(&tool);
}

std::unique_ptr<CallReader> make_python_call_reader(std::span<const Tool> tools) {
  return std::make_unique<PythonCallReader>(tools);
}

std::unique_ptr<CallReader> make_json_call_reader(std::span<const Tool> tools, CallSyntax syntax) {
  return std::make_unique<JsonCallReader>(tools, syntax);
}

}  // namespace shardlm
