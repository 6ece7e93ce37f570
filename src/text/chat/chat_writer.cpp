#include "text/chat/chat_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/data/messages.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "formats/json/json_object.h"
#include "text/chat/chat_messages.h"
#include "text/chat/template_dialect.h"
#include "text/reply/reply_form.h"

namespace shardlm {
namespace {

std::string sample_reply(const ChatTemplate& chat, std::string_view field, Json value) {
  Json messages =
      Json::parse(R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])");
  messages.back()[field] = std::move(value);
  return chat.sample(messages);
}

std::string_view find_reasoning_field(const ChatTemplate& chat) {
  const auto* found = std::ranges::find_if(reasoning_fields, [&](std::string_view field) {
    return sample_reply(chat, field, "sample_thought").find("sample_thought") != std::string::npos;
  });
  return found == reasoning_fields.end() ? std::string_view() : *found;
}

// Most want an object. Some refuse one, or would print it in Python's notation.
bool takes_arguments_as_text(const ChatTemplate& chat) {
  const auto render = [&](const Json& arguments) {
    const Json function = {{"name", "sample_tool"}, {"arguments", arguments}};
    const Json call = {{"id", "000000000"}, {"type", "function"}, {"function", function}};
    return sample_reply(chat, "tool_calls", Json::array({call}));
  };
  const Json arguments = {{"sample_key", 1}};
  const std::string text = render(arguments);
  return (text.empty() || text.find("{'sample_key'") != std::string::npos) &&
         render(arguments.dump()).find(arguments.dump()) != std::string::npos;
}

// The template would strip a thought that stands in the content, without a word.
void take_out_gemmas_thought(Json& reply) {
  const std::string content(trim_start(reply["content"].get_ref<const std::string&>()));
  const size_t end = content.find(gemmas_thought.end);
  if (!content.starts_with(gemmas_thought.begin) || end == std::string::npos) return;
  const std::string_view thought =
      trim(std::string_view(content).substr(0, end).substr(gemmas_thought.begin.size()));
  if (!thought.empty()) reply["reasoning_content"] = thought;
  reply["content"] = content.substr(end + gemmas_thought.end.size());
}

}  // namespace

ChatWriter::ChatWriter(const Tokenizer& tokenizer, ChatTemplate chat_template)
    : template_(std::move(chat_template)),
      controls_(tokenizer, &template_),
      reasoning_field_(find_reasoning_field(template_)),
      takes_arguments_as_text_(takes_arguments_as_text(template_)) {}

GuardedText ChatWriter::write(const Json& messages, bool add_generation_prompt) const {
  return controls_.guard({{"messages", fit(messages)}}, [&](const Json& variables) {
    const Json& given = variables["messages"];
    for (const SystemMessages allowed : {SystemMessages::anywhere, SystemMessages::first_only}) {
      Json placed = place_system_messages(given, allowed);
      std::string text = template_.render(placed, add_generation_prompt);
      if (shows_system_messages(std::move(placed), add_generation_prompt)) return text;
    }
    return template_.render(place_system_messages(given, SystemMessages::nowhere),
                            add_generation_prompt);
  });
}

GuardedText ChatWriter::write(std::span<const ChatMessage> messages) const {
  return write(messages_json(messages));
}

Json ChatWriter::fit(const Json& messages) const {
  Json fitted = prepare_messages(messages);
  for (size_t index = 0; index < fitted.size(); ++index) {
    Json& message = fitted[index];
    if (find_member(message, "content") == nullptr) message["content"] = "";
    message["role"] = fit_role(message["role"].get<std::string>(), index);
    if (message["role"] == "assistant") fit_reasoning(message);
    if (!message.contains("tool_calls")) continue;
    if (message["tool_calls"].empty()) {
      message.erase("tool_calls");
      continue;
    }
    for (Json& call : message["tool_calls"])
      fit_arguments(call);
  }
  return fitted;
}

// Many templates write any role that they are given, as after a slip of the pen.
std::string ChatWriter::fit_role(const std::string& role, size_t index) const {
  const auto is_quoted = [&](char quote) { return template_.mentions(quote + role + quote); };
  std::string usual = usual_role(role);
  if (usual == "system" || usual == "user" || usual == "assistant" || usual == "tool") return usual;
  if (!role.empty() && (is_quoted('\'') || is_quoted('"'))) return role;
  if (usual == "developer") return "system";
  throw InputError(
      R"(messages[{}] has the role "{}", which the chat template does not know. The usual roles are )"
      "system, user, assistant and tool",
      index, printable(role));
}

void ChatWriter::fit_reasoning(Json& message) const {
  if (writes_gemma4(template_)) take_out_gemmas_thought(message);
  const auto* field = std::ranges::find_if(reasoning_fields, [&](std::string_view name) {
    const std::string* text = find_string(message, name);
    return text != nullptr && !trim(*text).empty();
  });
  if (field == reasoning_fields.end() || *field == reasoning_field_) return;
  const std::string reasoning = message[*field];
  const std::string content = message["content"];
  if (!reasoning_field_.empty()) {
    message[reasoning_field_] = reasoning;
  } else if (template_.mentions(think_end) && content.find(think_end) == std::string::npos) {
    message["content"] =
        fmt::format("{}\n{}\n{}\n\n{}", think_begin, trim(reasoning), think_end, content);
  } else {
    return;
  }
  message.erase(*field);
}

void ChatWriter::fit_arguments(Json& call) const {
  Json& function = call.contains("function") ? call["function"] : call;
  if (!function.is_object()) return;
  Json& arguments = function["arguments"];
  const auto* text = arguments.get_ptr<const std::string*>();
  if (arguments.is_null() || (text != nullptr && trim(*text).empty())) {
    arguments = takes_arguments_as_text_ ? Json("{}") : Json::object();
  } else if (takes_arguments_as_text_) {
    if (text == nullptr) arguments = arguments.dump();
  } else if (text != nullptr && Json::accept(*text)) {
    arguments = parse_json(*text, "a call's arguments");
  }
}

bool ChatWriter::shows_system_messages(Json messages, bool add_generation_prompt) const {
  std::vector<std::string> tracers;
  for (Json& message : messages) {
    auto& content = message["content"].get_ref<std::string&>();
    if (message["role"] != "system" || trim(content).empty()) continue;
    content += tracers.emplace_back(fmt::format("{}{:06}", template_tracer, tracers.size()));
  }
  if (tracers.empty()) return true;
  const std::string text = template_.render(messages, add_generation_prompt);
  return std::ranges::all_of(
      tracers, [&](const std::string& tracer) { return text.find(tracer) != std::string::npos; });
}

}  // namespace shardlm
