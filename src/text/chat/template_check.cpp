#include "text/chat/template_check.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/error.h"
#include "formats/data/messages.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "formats/json/json_object.h"
#include "text/reply/reply_form.h"

namespace shardlm {
namespace {

// A shorter text may well occur in a prompt by chance.
constexpr size_t distinctive_bytes = 16;

std::string_view content_of(const Json& message) {
  return message.at("content").get_ref<const std::string&>();
}

// The one that holds the reply's reasoning.
std::string_view field_with_reasoning(const Json& reply) {
  for (const std::string_view field : reasoning_fields) {
    const std::string* text = find_string(reply, field);
    if (text != nullptr && !trim(*text).empty()) return field;
  }
  return "content";
}

bool occurs_in(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace

std::string_view reasoning_of(const Json& reply) {
  const std::string_view field = field_with_reasoning(reply);
  std::string_view text = trim(reply.at(field).get_ref<const std::string&>());
  if (field != "content") return text;
  if (!occurs_in(text, think_end)) return {};
  text = text.substr(0, text.find(think_end));
  return trim(text.substr(text.starts_with(think_begin) ? think_begin.size() : 0));
}

void TemplateCheck::require_tools(std::string_view prompt) const {
  if (tools_ == nullptr) return;
  if (template_.render(first_messages(messages_, index_), true) != prompt) return;
  throw InputError(
      R"(the chat template has no place for "tools". Give --chat-template one that writes them. To )"
      "learn the row without them, add --ignore-columns tools");
}

void TemplateCheck::require_context(size_t first, std::string_view prompt) const {
  const auto require = [&](size_t index) {
    const auto& role = messages_[index].at("role").get_ref<const std::string&>();
    const std::string_view content = trim(content_of(messages_[index]));
    if (role == "assistant" || content.empty()) return;
    const bool is_distinct = role == "user" || content.size() >= distinctive_bytes;
    if ((is_distinct && occurs_in(prompt, content)) || shows(index, "content", content)) return;
    throw InputError(
        R"(the chat template leaves out messages[{}], whose role is "{}". Move its text into a )"
        "user's message, or give --chat-template one that writes it",
        index, printable(role));
  };
  if (first > 0 && messages_.front().at("role") == "system") require(0);
  for (size_t index = first; index < index_; ++index)
    require(index);
}

void TemplateCheck::require_content_and_calls(std::string_view turn) const {
  const Json& reply = messages_[index_];
  if (reply.contains("tool_calls") && !shows_calls()) {
    throw InputError(
        "the chat template leaves out {} tool call of messages[{}]. Give --chat-template one that "
        "writes every call",
        reply["tool_calls"].size() > 1 ? "a" : "the", index_);
  }
  std::string_view content = content_of(reply);
  if (field_with_reasoning(reply) == "content" && occurs_in(content, think_end)) {
    content.remove_prefix(content.find(think_end) + think_end.size());
  }
  content = trim(content);
  if (occurs_in(turn, content) || shows(index_, "content", content)) return;
  throw InputError(
      "the chat template leaves out the text of messages[{}]{}. Remove that text, or give "
      "--chat-template one that writes it",
      index_, reply.contains("tool_calls") ? ", beside its tool call" : "");
}

bool TemplateCheck::shows_reasoning(std::string_view turn) const {
  const Json& reply = messages_[index_];
  const std::string_view reasoning = reasoning_of(reply);
  if (reasoning.empty()) return true;
  const std::string_view field = field_with_reasoning(reply);
  const bool is_distinct = reasoning.size() >= distinctive_bytes &&
                           (field == "content" || !occurs_in(content_of(reply), reasoning));
  return (is_distinct && occurs_in(turn, reasoning)) || shows(index_, field, reasoning);
}

void TemplateCheck::refuse_reasoning() const {
  const std::string_view field = field_with_reasoning(messages_[index_]);
  throw InputError(
      "the chat template has no place for the reasoning in messages[{}].{}. Give --chat-template "
      "one that writes it. To learn the reply without it, {}",
      index_, field,
      field == "content" ? "remove it from the content"
                         : fmt::format("add --ignore-columns {}", field));
}

// A tool's name alone proves nothing, as the reply's text or another call may have it too.
bool TemplateCheck::shows_calls() const {
  Json messages = first_messages(messages_, index_ + 1);
  std::vector<std::string> tracers;
  for (Json& call : messages.back()["tool_calls"]) {
    Json& function = call.contains("function") ? call["function"] : call;
    if (find_string(function, "name") == nullptr) continue;
    function["name"].get_ref<std::string&>() +=
        tracers.emplace_back(fmt::format("{}{:06}", template_tracer, tracers.size()));
  }
  const std::string text = template_.render(messages, {.tools = tools_});
  return std::ranges::all_of(tracers,
                             [&](const std::string& tracer) { return occurs_in(text, tracer); });
}

bool TemplateCheck::shows(size_t message, std::string_view field, std::string_view part) const {
  const bool is_reply = message == index_;
  Json messages = first_messages(messages_, is_reply ? index_ + 1 : index_);
  const auto offset =
      part.data() - messages_[message].at(field).get_ref<const std::string&>().data();
  messages[message][field].get_ref<std::string&>().insert(offset, template_tracer);
  return occurs_in(
      template_.render(messages, {.add_generation_prompt = !is_reply, .tools = tools_}),
      template_tracer);
}

}  // namespace shardlm
