#include "text/chat/chat_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "formats/json/json_member.h"
#include "text/chat/chat_messages.h"
#include "text/chat/harmony_inputs.h"
#include "text/chat/template_dialect.h"
#include "text/reply/reply_parser.h"

namespace shardlm {
namespace {

constexpr size_t max_tool_name_bytes = 256;
constexpr size_t max_template_variables = 64;
constexpr std::array<std::string_view, 7> efforts{"none", "minimal", "low", "medium",
                                                  "high", "xhigh",   "max"};

const Json* given(const Json* field) {
  return field == nullptr || field->is_null() ? nullptr : field;
}

SystemMessages find_system_messages(const ChatTemplate& chat) {
  const auto shows = [&](std::string_view messages) {
    return chat.sample(Json::parse(messages)).find("sample_rule") != std::string::npos;
  };
  if (!shows(
          R"([{"role": "system", "content": "sample_rule"}, {"role": "user", "content": "a"}])")) {
    return SystemMessages::nowhere;
  }
  // Some would show only the last of several.
  return shows(R"([{"role": "system", "content": "a"}, {"role": "user", "content": "b"},
                   {"role": "system", "content": "sample_rule"}, {"role": "assistant", "content": "c"},
                   {"role": "system", "content": "d"}, {"role": "user", "content": "e"}])")
             ? SystemMessages::anywhere
             : SystemMessages::first_only;
}

bool refuses_question_after_result(const ChatTemplate& chat) {
  Json messages = Json::parse(R"([{"role": "user", "content": "a"},
      {"role": "assistant", "content": "", "tool_calls": [{"id": "000000000", "type": "function",
       "function": {"name": "sample_tool", "arguments": {}}}]},
      {"role": "tool", "tool_call_id": "000000000", "content": "b"}])");
  if (chat.sample(messages).empty()) return false;
  messages.push_back({{"role", "user"}, {"content", "c"}});
  return chat.sample(messages).empty();
}

struct CallForm {
  CallSyntax syntax = CallSyntax::tagged_json;
  // Some templates ask for a syntax, but expect earlier calls in the messages' text.
  bool is_written = true;
  // Phi-4-mini's takes the tools as text, in a field of the system message.
  bool has_tools_in_message = false;
};

std::optional<CallForm> find_form_in_message(const ChatTemplate& chat) {
  const std::string text = chat.sample(Json::parse(R"([
      {"role": "system", "content": "a", "tools": "sample_tool"}, {"role": "user", "content": "b"}])"));
  if (text.find("<|tool|>sample_tool") == std::string::npos) return std::nullopt;
  return CallForm{CallSyntax::marked_list, false, true};
}

// For such a template, from its prompt for a question with tools.
std::optional<CallForm> find_asked_form(const ChatTemplate& chat, std::string_view asked) {
  const std::string answered = chat.sample(Json::parse(R"([{"role": "user", "content": "a"},
      {"role": "assistant", "content": "b"}, {"role": "tool", "content": "sample_result"}])"));
  if (answered.find("sample_result") == std::string::npos) return std::nullopt;
  const auto has = [&](std::string_view text) { return asked.find(text) != std::string::npos; };
  if (has(marked_list_begin)) return CallForm{CallSyntax::marked_list, false};
  if (has(call_begin) && has(R"("arguments")")) return CallForm{CallSyntax::tagged_json, false};
  return std::nullopt;
}

// The one in which the parser finds a call that the template has written.
std::optional<CallForm> find_call_form(const ChatTemplate& chat) {
  if (writes_harmony(chat)) return CallForm{CallSyntax::harmony};
  const Json tools = Json::parse(R"([{"type": "function", "function": {
      "name": "sample_tool", "description": "a", "parameters": {"type": "object", "required": [],
      "properties": {"count": {"type": "integer", "description": "b"}}}}}])");
  const std::string asked = chat.sample(Json::parse(R"([{"role": "user", "content": "c"}])"),
                                        {.add_generation_prompt = true, .tools = &tools});
  if (asked.find("sample_tool") == std::string::npos) return find_form_in_message(chat);
  const Json with_call = Json::parse(R"([{"role": "user", "content": "c"},
      {"role": "assistant", "content": "", "tool_calls": [{"id": "000000000", "type": "function",
       "function": {"name": "sample_tool", "arguments": {"count": 7}}}]}])");
  const std::string called = chat.sample(with_call, {.tools = &tools});
  const std::string turn(std::ranges::mismatch(asked, called).in2, called.end());

  if (turn.find("sample_tool") == std::string::npos) return find_asked_form(chat, asked);
  const bool is_xml = turn.find("<function=sample_tool>") != std::string::npos;
  const bool is_named = turn.find(arguments_begin) != std::string::npos;
  for (const CallSyntax syntax :
       {is_xml ? CallSyntax::tagged_xml : CallSyntax::tagged_json,
        is_named ? CallSyntax::named_json : CallSyntax::json_list, CallSyntax::marked_list,
        CallSyntax::python, CallSyntax::gemma, CallSyntax::bare_json}) {
    ReplyParser parser({.tools = {{"sample_tool", "{}"}}, .call_syntax = syntax});
    for (const ReplyPiece& piece : parser.push(syntax == CallSyntax::bare_json ? turn : called)) {
      if (piece.kind == ReplyPiece::Kind::arguments && piece.text == R"({"count": 7})") {
        return CallForm{syntax};
      }
    }
  }
  return std::nullopt;
}

// For each of `efforts`, the nearest that the template takes, and of two the higher.
std::vector<std::string_view> find_taken_efforts(const ChatTemplate& chat) {
  std::vector<std::string_view> nearest(efforts.begin(), efforts.end());
  if (!chat.mentions("reasoning_effort")) return nearest;
  std::vector<int> taken;
  for (int level = std::ssize(efforts) - 1; level > 0; --level) {
    const Json variables = {{"reasoning_effort", efforts[level]}, {"enable_thinking", true}};
    const Json question = Json::parse(R"([{"role": "user", "content": "a"}])");
    if (!chat.sample(question, {.variables = &variables}).empty()) taken.push_back(level);
  }
  // The first turns thinking off, which no other can stand in for.
  for (int level = 1; level < std::ssize(efforts) && !taken.empty(); ++level) {
    nearest[level] =
        efforts[std::ranges::min(taken, {}, [&](int other) { return std::abs(other - level); })];
  }
  return nearest;
}

Tool read_tool(const Json& tool, size_t index) {
  const Json& function = member_or_null(tool, "function");
  if (member_or_null(tool, "type") != "function" || !member_or_null(function, "name").is_string()) {
    throw InputError(
        R"(tools[{}] must be {{"type": "function", "function": {{"name": ...}}}}; no other type is )"
        "supported",
        index);
  }
  const std::string name = function["name"];
  if (name.empty() || name.size() > max_tool_name_bytes ||
      name.find_first_of("<>\n") != std::string::npos) {
    throw InputError("tools[{}].function.name must have 1 to {} bytes, and no <, > or line end",
                     index, max_tool_name_bytes);
  }
  const Json& parameters = member_or_null(function, "parameters");
  const Json& properties = member_or_null(parameters, "properties");
  if (!(parameters.is_null() || parameters.is_object()) ||
      !(properties.is_null() || properties.is_object())) {
    throw InputError("tools[{}].function.parameters must be the JSON schema of an object", index);
  }
  return {.name = name,
          .parameters = parameters.empty() ? R"({"properties": {}})" : parameters.dump(),
          .strict = member_or_null(function, "strict") == true};
}

std::vector<Tool> read_tools(const ChatInputs& inputs) {
  std::vector<Tool> tools;
  std::set<std::string> names;
  for (const Json* list : {given(inputs.tools), given(inputs.unlisted_tools)}) {
    if (list == nullptr) continue;
    if (!list->is_array()) throw InputError("tools must be a list");
    for (const Json& tool : *list) {
      tools.push_back(read_tool(tool, tools.size()));
      if (!names.insert(tools.back().name).second) {
        throw InputError("tools has two functions named {}", tools.back().name);
      }
    }
  }
  return tools;
}

void apply_tool_choice(const Json* choice, ReplyForm& form) {
  if (choice == nullptr || *choice == "auto") return;
  if (*choice == "none") {
    form.tools.clear();
    return;
  }
  form.call_required = true;
  if (*choice == "required") {
    if (form.tools.empty()) throw InputError("tool_choice requires a call, but there are no tools");
    return;
  }
  const Json& name = member_or_null(member_or_null(*choice, "function"), "name");
  if (member_or_null(*choice, "type") != "function" || !name.is_string()) {
    throw InputError(R"(tool_choice must be "none", "auto", "required" or )"
                     R"({"type": "function", "function": {"name": ...}})");
  }
  std::erase_if(form.tools, [&](const Tool& tool) { return name != tool.name; });
  if (form.tools.empty()) {
    throw InputError("tool_choice names {:.100}, which is not among the tools", name.dump());
  }
  form.parallel_calls = false;
}

Json template_variables(const ChatInputs& inputs, std::span<const std::string_view> taken_efforts) {
  Json variables = Json::object();
  if (const auto& effort = inputs.reasoning_effort) {
    const size_t level = std::ranges::find(efforts, *effort) - efforts.begin();
    if (level == efforts.size()) {
      throw InputError("reasoning_effort must be one of {}", fmt::join(efforts, ", "));
    }
    variables = {{"reasoning_effort", taken_efforts[level]},
                 {"enable_thinking", *effort != "none"}};
  }
  const Json* more = given(inputs.chat_template_kwargs);
  if (more == nullptr) return variables;
  if (!more->is_object() || more->size() > max_template_variables) {
    throw InputError("chat_template_kwargs must be an object with at most {} keys",
                     max_template_variables);
  }
  for (const auto& [name, value] : more->items()) {
    if (name == "messages" || name == "tools" || name == "documents" ||
        name == "add_generation_prompt" || name.starts_with('_')) {
      throw InputError("chat_template_kwargs cannot set {:.100}", name);
    }
  }
  variables.update(*more);
  return variables;
}

}  // namespace

struct ChatFormat::Traits {
  SystemMessages system_messages;
  // None if tools have to be spelled out.
  std::optional<CallForm> calls;
  // None if the model does not think.
  std::optional<ThoughtMarkers> thought;
  std::vector<std::string_view> taken_efforts;
  bool wraps_content;
  bool refuses_question_after_result;
};

ChatFormat::ChatFormat(ChatTemplate chat_template, ControlTokens controls)
    : template_(std::move(chat_template)),
      controls_(std::move(controls)),
      traits_(std::make_shared<Traits>(
          find_system_messages(template_), find_call_form(template_),
          find_thought_markers(template_), find_taken_efforts(template_),
          template_.mentions(response_end), refuses_question_after_result(template_))) {}

ChatPrompt ChatFormat::prompt(const ChatInputs& inputs) const {
  ReplyForm reply{.tools = read_tools(inputs),
                  .call_syntax = traits_->calls.value_or(CallForm{}).syntax,
                  .wraps_content = traits_->wraps_content};
  // A template without markers has no way to write a second call, and in Harmony one ends a reply.
  reply.parallel_calls = inputs.parallel_tool_calls && reply.call_syntax != CallSyntax::bare_json &&
                         !reply.is_harmony();
  apply_tool_choice(given(inputs.tool_choice), reply);

  if (inputs.messages == nullptr) throw InputError("messages is missing");
  Json given_variables = template_variables(inputs, traits_->taken_efforts);
  given_variables["messages"] = normalize_messages(*inputs.messages);
  const Continued part = inputs.continue_final_message;
  const bool continues = part != Continued::nothing;
  if (continues) check_prefill(given_variables["messages"], part);
  if (!reply.tools.empty() && given(inputs.tools) != nullptr)
    given_variables["tools"] = *inputs.tools;
  if (reply.is_harmony()) fit_to_harmony(given_variables);

  // The tags in which tools are spelled out are markup, like the template's own.
  GuardedText prompt = controls_.guard(given_variables, [&](const Json& variables) {
    Json messages = variables["messages"];
    const Json* tools = find_member(variables, "tools");
    if (!traits_->calls) {
      messages = spell_out_tools(std::move(messages), std::exchange(tools, nullptr));
    } else if (traits_->calls->has_tools_in_message) {
      spell_out_calls(messages, reply.call_syntax, marked_list_end);
      if (tools != nullptr) put_tools_in_system_message(messages, *std::exchange(tools, nullptr));
    } else if (!traits_->calls->is_written) {
      spell_out_calls(messages, reply.call_syntax);
    }
    if (is_mistrals(reply.call_syntax)) shorten_call_ids(messages);
    messages = place_system_messages(std::move(messages), traits_->system_messages);
    if (traits_->refuses_question_after_result)
      messages = join_questions_to_results(std::move(messages));
    RenderOptions options{.tools = tools, .variables = &variables};
    if (continues) {
      mark_prefill_end(messages, part);
      return cut_at_prefill_end(template_.render(messages, options));
    }
    options.add_generation_prompt = inputs.add_generation_prompt;
    return template_.render(messages, options);
  });
  // A tag that a message ends with opens no thought.
  if (reply.is_harmony()) {
    reply.reasoning = Reasoning::possible;
  } else if (const auto& markers = traits_->thought) {
    const bool ends_in_text = !prompt.literal.empty() &&
                              prompt.text.rfind(markers->begin.front()) <= prompt.literal.back();
    reply.thought = *markers;
    reply.reasoning = ends_in_text ? Reasoning::possible : reasoning_after(prompt.text, *markers);
  }
  if (continues) {
    resume_form(reply, given_variables["messages"], part, prompt.text,
                reply.is_harmony() || traits_->thought);
  }
  return {std::move(prompt.text), std::move(prompt.literal), std::move(reply)};
}

}  // namespace shardlm
