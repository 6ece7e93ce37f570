#include <algorithm>
#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_file.h"
#include "text/grammar/schema.h"
#include "text/tools/call_reader.h"

namespace shardlm {
namespace {

using Kind = ReplyPiece::Kind;

constexpr std::string_view function_begin = "<function=";
constexpr std::string_view function_end = "</function>";
constexpr std::string_view parameter_begin = "<parameter=";
constexpr std::string_view parameter_end = "</parameter>";
constexpr std::array tags_after_value{parameter_begin, function_end, call_end};

// A value ends at the first </parameter> that one of the call's tags follows, so it may hold
// others. If the text may be such an end, this is as much of the following tag as it has.
std::optional<std::string_view> tag_after_value(std::string_view text) {
  // The line end is optional, like the one after the opening tag.
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (parameter_end.starts_with(text)) return "";
  if (!text.starts_with(parameter_end)) return std::nullopt;
  text.remove_prefix(
      std::min(text.find_first_not_of(" \t\r\n", parameter_end.size()), text.size()));
  const auto may_be = [&](std::string_view tag) { return tag.starts_with(text); };
  return std::ranges::any_of(tags_after_value, may_be) ? std::optional(text) : std::nullopt;
}

// A value that could be of several types. What is none of the others is a string.
std::string typed_value(const std::string& text, const ValueKinds& kinds) {
  std::string json(trim(text));
  // The templates write these as Python does.
  if (json == "True") json = "true";
  if (json == "False") json = "false";
  if (json == "None") json = "null";
  if (!kinds.types.contains("string")) json = repaired_json(json);

  if (std::ranges::find(kinds.texts, text) == kinds.texts.end() && Json::accept(json)) {
    // The first byte of a container is enough, and its depth has no limit.
    const bool is_container = json.starts_with('{') || json.starts_with('[');
    std::string type = json.starts_with('{') ? "object" : "array";
    if (!is_container) type = Json::parse(json).type_name();
    if (!kinds.types.contains("string") || (type != "string" && kinds.types.contains(type))) {
      return json;
    }
  }
  return '"' + escaped_for_json(text) + '"';
}

class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(std::span<const Tool> tools) : tools_(tools) {}

  std::optional<std::string> read(char byte, std::vector<ReplyPiece>& pieces) override {
    if (in_value_ && !read_value(byte, pieces)) return std::nullopt;
    if (held_.empty() && is_white_space(byte)) return std::nullopt;
    held_ += byte;
    const std::string_view opening = started() ? parameter_begin : function_begin;
    if (opening.starts_with(held_)) return std::nullopt;
    if (held_.starts_with(opening) && byte != '<' && byte != '\n') {
      if (byte != '>') return std::nullopt;
      if (open(held_.substr(opening.size(), held_.size() - opening.size() - 1), pieces)) {
        held_.clear();
        return std::nullopt;
      }
    }
    if (!started()) return held_;
    if (held_ != function_end && function_end.starts_with(held_)) return std::nullopt;
    add_piece(pieces, Kind::arguments, "}");
    return held_ == function_end ? "" : held_;
  }

  void cut_short(std::vector<ReplyPiece>& pieces) override {
    if (!in_value_) return;
    add_piece(pieces, Kind::arguments,
              kinds_.only_text() ? escaped_for_json(held_) : value_ + held_);
  }

  bool started() const override { return tool_ != nullptr; }
  bool has_arguments() const override { return false; }

 private:
  // Starts the call or a parameter, and returns whether there is such a thing.
  bool open(const std::string& name, std::vector<ReplyPiece>& pieces) {
    if (!started()) {
      tool_ = find_tool(tools_, name);
      if (tool_ == nullptr) return false;
      schema_ = parse_json(tool_->parameters, name);
      add_piece(pieces, Kind::call, name);
      add_piece(pieces, Kind::arguments, "{");
      return true;
    }
    const Json* schema = property_schema(schema_, name);
    kinds_ = value_kinds(schema == nullptr ? Json() : *schema, schema_);
    add_piece(pieces, Kind::arguments,
              fmt::format(R"({}"{}": {})", std::exchange(separator_, ", "), escaped_for_json(name),
                          kinds_.only_text() ? "\"" : ""));
    in_value_ = true;
    at_value_start_ = true;
    return true;
  }

  // Returns whether the value has ended. All of the next tag but this, its last byte, is then held.
  bool read_value(char byte, std::vector<ReplyPiece>& pieces) {
    if (std::exchange(at_value_start_, false) && byte == '\n') return false;
    held_ += byte;
    for (; !tag_after_value(held_); held_.erase(0, 1))
      value_ += held_.front();
    // A string goes out as it comes. Anything else has to be seen whole.
    if (kinds_.only_text())
      add_piece(pieces, Kind::arguments, escaped_for_json(std::exchange(value_, {})));

    const std::string tag(*tag_after_value(held_));
    if (std::ranges::count(tags_after_value, tag) == 0) return false;
    add_piece(pieces, Kind::arguments, kinds_.only_text() ? "\"" : typed_value(value_, kinds_));
    held_ = tag.substr(0, tag.size() - 1);
    value_.clear();
    in_value_ = false;
    return true;
  }

  std::span<const Tool> tools_;
  const Tool* tool_ = nullptr;
  Json schema_;
  ValueKinds kinds_;
  std::string held_;  // what may be the start of a tag
  std::string value_;
  std::string_view separator_;
  bool in_value_ = false;
  bool at_value_start_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_xml_call_reader(std::span<const Tool> tools) {
  return std::make_unique<XmlCallReader>(tools);
}

}  // namespace shardlm
