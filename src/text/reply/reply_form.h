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
constexpr std::string_view call_id_begin = "[CALL_ID]";
constexpr std::string_view arguments_begin = "[ARGS]";
constexpr std::string_view marked_list_begin = "<|tool_call|>";
constexpr std::string_view marked_list_end = "<|/tool_call|>";
constexpr std::string_view python_calls_begin = "<function_calls>";
constexpr std::string_view python_calls_end = "</function_calls>";
constexpr std::string_view response_begin = "<response>";
constexpr std::string_view response_end = "</response>";

// Gemma 4's.
constexpr std::string_view gemma_channel = "<|channel>";
constexpr std::string_view gemma_call_begin = "<|tool_call>";
constexpr std::string_view gemma_call_end = "<tool_call|>";
constexpr std::string_view gemma_quote = R"(<|"|>)";
// The model writes it after its calls, and then waits for their results.
constexpr std::string_view gemma_results_begin = "<|tool_response>";

struct ThoughtMarkers {
  std::string_view begin = think_begin;
  std::string_view end = think_end;
  // If not, they are text once the content has begun.
  bool count_anywhere = false;
};

constexpr ThoughtMarkers mistrals_thought{"[THINK]", "[/THINK]"};
// Gemma 4 may open a thought that it was told to skip, or close one twice.
constexpr ThoughtMarkers gemmas_thought{"<|channel>thought", "<channel|>", true};

// Some tokenizers make special tokens of these. A parser and a grammar see them as text even so.
constexpr std::array reply_markers{
    think_begin,          think_end,          call_begin,         call_end,
    call_list_begin,      call_id_begin,      arguments_begin,    marked_list_begin,
    marked_list_end,      python_calls_begin, python_calls_end,   mistrals_thought.begin,
    mistrals_thought.end, gemma_channel,      gemmas_thought.end, gemma_call_begin,
    gemma_call_end,       gemma_quote};

// Harmony is gpt-oss's format. A reply is a series of messages, each with a header that names its
// channel and perhaps a tool. Unlike those above, these are markers only in such a reply.
constexpr std::string_view harmony_start = "<|start|>";
constexpr std::string_view harmony_channel = "<|channel|>";
constexpr std::string_view harmony_constrain = "<|constrain|>";
constexpr std::string_view harmony_message = "<|message|>";
constexpr std::string_view harmony_end = "<|end|>";
constexpr std::array harmony_markers{harmony_start, harmony_channel, harmony_constrain,
                                     harmony_message, harmony_end};
// A message ends only where the next one starts, so that a reply can speak of either marker.
constexpr std::string_view harmony_boundary = "<|end|><|start|>";
constexpr std::string_view harmony_recipient = "to=functions.";
constexpr std::string_view harmony_thought_header = "<|channel|>analysis<|message|>";
constexpr std::string_view harmony_answer_header = "<|channel|>final<|message|>";

enum class Reasoning : uint8_t {
  none,
  possible,  // the reply may start with <think>
  open,      // the prompt ends with <think>
};

// For the reply of a model that may think.
constexpr Reasoning reasoning_after(std::string_view prompt, ThoughtMarkers markers = {}) {
  prompt = prompt.substr(0, prompt.find_last_not_of(" \n") + 1);
  if (prompt.ends_with(markers.begin)) return Reasoning::open;
  return prompt.ends_with(markers.end) ? Reasoning::none : Reasoning::possible;
}

enum class CallSyntax : uint8_t {
  tagged_json,  // <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
  tagged_xml,   // <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
  bare_json,    // {"name": "f", "parameters": {"a": 1}}, as the whole reply
  json_list,    // [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
  named_json,   // [TOOL_CALLS]f[ARGS]{"a": 1}
  marked_list,  // <|tool_call|>[{"name": "f", "arguments": {"a": 1}}], and perhaps an end
  python,       // <function_calls>f(a=1)</function_calls>, with a line for each call
  gemma,        // <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
  harmony,      // <|channel|>commentary to=functions.f<|message|>{"a": 1}
};

// Models mix up the two forms of a family, so either is read.
constexpr bool is_tagged(CallSyntax syntax) {
  return syntax == CallSyntax::tagged_json || syntax == CallSyntax::tagged_xml;
}
constexpr bool is_mistrals(CallSyntax syntax) {
  return syntax == CallSyntax::json_list || syntax == CallSyntax::named_json;
}
constexpr bool is_listed(CallSyntax syntax) {
  return is_mistrals(syntax) || syntax == CallSyntax::marked_list;
}

// What opens a call, or a list of them, in a syntax that is not bare.
constexpr std::string_view call_marker(CallSyntax syntax) {
  if (is_mistrals(syntax)) return call_list_begin;
  if (syntax == CallSyntax::marked_list) return marked_list_begin;
  if (syntax == CallSyntax::gemma) return gemma_call_begin;
  return syntax == CallSyntax::python ? python_calls_begin : call_begin;
}

struct Tool {
  std::string name;
  // The text of a JSON schema of its arguments.
  std::string parameters;
  // Whether that schema is refused if a part of it cannot be enforced.
  bool strict = false;
};

// What stands between gemma_call_begin and a call's first key.
inline std::string gemma_call_head(const Tool& tool) {
  return "call:" + tool.name + '{';
}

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
  ThoughtMarkers thought;
  // Whether the content may stand between <response> tags, which are no part of it.
  bool wraps_content = false;
  // Set if the prompt ends inside the reply: its text there, from the place that `reasoning` tells.
  std::optional<std::string> prefill;
  // The most tokens that the model may think for.
  std::optional<int64_t> thought_budget;

  // Then its thought and its content are messages too, with or without tools.
  bool is_harmony() const { return call_syntax == CallSyntax::harmony; }
  // Then the markers of a thought are control tokens, which text that is not split would lose.
  bool hides_thought_markers() const { return is_harmony() || thought.begin != think_begin; }
  // Whether the model may write any text, and end where it likes, outside of calls.
  bool is_free_text() const { return !call_required && !content_schema; }
  bool needs_grammar() const { return !is_free_text() || !tools.empty(); }
  // A grammar's time follows this.
  size_t schema_bytes() const {
    size_t bytes = content_schema ? content_schema->size() : 0;
    for (const Tool& tool : tools)
      bytes += tool.parameters.size();
    return bytes;
  }

  // What a parser or a grammar has to pass before the reply's first token.
  std::string lead_in() const {
    if (!prefill || !is_harmony()) return prefill.value_or("");
    if (reasoning == Reasoning::open) return std::string(harmony_thought_header);
    // In a prompt, what a message's text spells is no marker.
    return std::string(harmony_answer_header) + (content_schema ? *prefill : "");
  }
};

}  // namespace shardlm
