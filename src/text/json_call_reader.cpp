#include <algorithm>
#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/json_file.h"
#include "text/call_reader.h"

namespace shardlm {
namespace {

using Kind = ReplyPiece::Kind;

// An object with any other key is data.
constexpr std::array<std::string_view, 5> call_keys{"name", "arguments", "parameters", "type",
                                                    "id"};

// Finds the end of a JSON string, object or list, without checking what is in it.
class ValueScanner {
 public:
  // Whether this byte can be part of the value. A tag outside of a string shows a missing bracket.
  bool fits(char byte) const {
    if (in_string_) return true;
    return depth_ > 0 ? byte != '<' : byte == '"' || byte == '{' || byte == '[';
  }

  // Returns whether the value ends with this byte.
  bool take(char byte) {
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

 private:
  enum class Next : uint8_t { brace, key, colon, value, comma, nothing };

  // These return whether the byte fits.
  bool read_sign(char byte) {
    if (is_space(byte)) return true;
    if (next_ == Next::brace && byte == '[') return syntax_ == CallSyntax::json_list;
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
    if (is_first && is_space(byte)) return true;
    if (!scanner_.fits(byte)) return false;
    if (is_first && byte == '{' && at_arguments() && tool_ != nullptr && !started_) {
      start("", pieces);
      streaming_ = true;
    }
    if (streaming_) {
      add_piece(pieces, Kind::arguments, {&byte, 1});
    } else {
      item_ += byte;
    }
    if (!scanner_.take(byte)) return true;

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
      early_arguments_ = value.starts_with('{') ? value : unquoted(value);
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

}  // namespace

std::unique_ptr<CallReader> make_json_call_reader(std::span<const Tool> tools, CallSyntax syntax) {
  return std::make_unique<JsonCallReader>(tools, syntax);
}

}  // namespace shardlm
