// What a reply may consist of, and how its model writes each part.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

constexpr std::string_view think_begin = "<think>";
constexpr std::string_view think_end = "</think>";
constexpr std::string_view call_begin = "<tool_call>";
constexpr std::string_view call_end = "</tool_call>";
constexpr std::string_view call_list_begin = "[TOOL_CALLS]";

// Some tokenizers make special tokens of these. A parser and a grammar see them as text even so.
constexpr std::array reply_markers{think_begin, think_end, call_begin, call_end, call_list_begin};

enum class Reasoning : uint8_t {
  none,
  possible,  // the reply may start with <think>
  open,      // the prompt ends with <think>
};

enum class CallSyntax : uint8_t {
  tagged_json,  // <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
  tagged_xml,   // <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
  bare_json,    // {"name": "f", "parameters": {"a": 1}}, as the whole reply
  json_list,    // [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
};

struct Tool {
  std::string name;
  // The text of a JSON schema of its arguments.
  std::string parameters;
  // Whether its arguments must fit that schema even in a call that was not required.
  bool strict = false;
};

constexpr std::string_view any_object_schema = R"({"type": "object"})";

// The default is plain text.
struct ReplyForm {
  Reasoning reasoning = Reasoning::none;
  // The text of a JSON schema that the content must fit.
  std::optional<std::string> content_schema;

  // Those that may be called.
  std::vector<Tool> tools;
  CallSyntax call_syntax = CallSyntax::tagged_json;
  bool call_required = false;
  bool parallel_calls = true;
};

}  // namespace shardlm
