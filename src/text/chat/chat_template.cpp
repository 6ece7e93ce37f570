#include "text/chat/chat_template.h"

#include <utility>

#include "base/error.h"
#include "formats/bridge_call.h"
#include "formats/chat_template_file.h"
#include "formats/files/characters.h"
#include "formats/gguf/model_file.h"
#include "formats/json/json_member.h"
#include "text/chat/template_dialect.h"
#include "text/tokenizer/settings.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

constexpr int64_t start_of_2025_s = 1735689600;

bool has_string(const Json& object, const char* key, std::string_view value) {
  const std::string* found = find_string(object, key);
  return found != nullptr && *found == value;
}

std::filesystem::path own_template(const std::filesystem::path& folder) {
  if (const auto file = find_chat_template(folder)) return *file;
  throw InputError(
      "{}: this model has no chat template, in {}. "
      "Give it a plain prompt, or use a model that was tuned for chat",
      folder.string(),
      gguf::is_model_file(folder) ? "its metadata"
                                  : "chat_template.jinja or tokenizer_config.json");
}

std::string join_text_parts(const Json& parts, std::string_view where) {
  std::string text;
  for (size_t index = 0; index < parts.size(); ++index) {
    const char* type = has_string(parts[index], "type", "refusal") ? "refusal" : "text";
    const std::string* part = find_string(parts[index], type);
    if (part == nullptr || !has_string(parts[index], "type", type)) {
      throw InputError(
          R"({}[{}] must be {{"type": "text", "text": "..."}}; only text is supported)", where,
          index);
    }
    if (!text.empty() && !part->empty()) text += '\n';
    text += *part;
  }
  return text;
}

// Checks a message, and leaves its content as one string.
void prepare_message(Json& message, size_t index) {
  if (find_string(message, "role") == nullptr) {
    throw InputError(R"(messages[{}] must be an object with a string as its "role")", index);
  }
  const std::string where = fmt::format("messages[{}].content", index);
  const auto content = message.find("content");
  if (content == message.end() || content->is_null()) {
    if (message.contains("tool_calls")) return;
    throw InputError("{} is missing", where);
  }
  if (content->is_array()) *content = join_text_parts(*content, where);
  if (!content->is_string()) throw InputError("{} must be a string or a list of text parts", where);
  require_utf8(content->get_ref<const std::string&>(), where);
}

std::string dump_variables(const Json& variables) {
  try {
    return variables.dump();
  } catch (const Json::type_error&) {
    throw InputError("a message has a field that is not valid UTF-8; convert it to UTF-8");
  }
}

}  // namespace

Json prepare_messages(Json messages) {
  if (!messages.is_array() || messages.empty()) {
    throw InputError("messages must be a list with at least one message");
  }
  for (size_t index = 0; index < messages.size(); ++index) {
    prepare_message(messages[index], index);
  }
  return messages;
}

Json messages_json(std::span<const ChatMessage> messages) {
  Json list = Json::array();
  for (const ChatMessage& message : messages) {
    list.push_back({{"role", message.role}, {"content", message.content}});
  }
  return list;
}

Json first_messages(const Json& messages, size_t count) {
  return Json::array_t(messages.begin(), messages.begin() + static_cast<ptrdiff_t>(count));
}

ChatTemplate::ChatTemplate(const std::filesystem::path& folder,
                           const std::optional<std::filesystem::path>& file, TemplateClock clock)
    : origin_(file ? *file : own_template(folder)) {
  const TokenizerSettings settings(folder);
  source_ = std::make_shared<const std::string>(read_chat_template(origin_));
  require_utf8(*source_, origin_);

  BridgeTemplate* compiled = nullptr;
  take_output(bridge_template_new(bridge_text(*source_), &compiled), origin_,
              "the chat template does not compile");
  handle_.reset(compiled, bridge_template_free);

  Json constants = Json::object();
  for (const auto& [name, token] : settings.named_tokens.items()) {
    constants[name] = token.at("content");
  }
  if (clock == TemplateClock::stopped) constants["_time"] = start_of_2025_s;
  constants_ = std::make_shared<const Json>(std::move(constants));
}

std::string ChatTemplate::render(const Json& messages, const RenderOptions& options) const {
  Json variables = *constants_;
  if (options.variables != nullptr) variables.update(*options.variables);
  variables["add_generation_prompt"] = options.add_generation_prompt;
  variables["tools"] = options.tools == nullptr ? Json() : *options.tools;
  variables["documents"] = nullptr;
  variables["_generation_begin"] = options.generation_begin;
  variables["_generation_end"] = options.generation_end;
  variables["messages"] = prepare_messages(messages);
  std::string text = run(variables);
  if (options.add_generation_prompt && writes_gemma4(*this)) {
    reopen_gemma_turn(std::move(variables), text);
  }
  return text;
}

std::string ChatTemplate::run(const Json& variables) const {
  return take_output(bridge_template_render(handle_.get(), bridge_text(dump_variables(variables))),
                     origin_, "the chat template rejects these messages");
}

// Gemma 4's template writes the text beside a call after the call's result. It ends the turn there,
// and opens no other. The reply would start outside any turn, so it gets a question's opening.
void ChatTemplate::reopen_gemma_turn(Json variables, std::string& prompt) const {
  const size_t last_end = prompt.rfind(gemma_turn_end);
  if (last_end == std::string::npos) return;
  const size_t closed = last_end + gemma_turn_end.size();
  const std::string_view rest = trim(std::string_view(prompt).substr(closed));
  if (!rest.empty() && rest != gemmas_thought.begin) return;
  variables["messages"] = Json::parse(R"([{"role": "user", "content": "a"}])");
  const std::string asked = run(variables);
  const size_t opening = asked.rfind(gemma_reply_begin);
  if (opening != std::string::npos) prompt = prompt.substr(0, closed) + asked.substr(opening);
}

ChatTemplate ChatTemplate::with_thinking() const {
  return with_constant("enable_thinking", true);
}

ChatTemplate ChatTemplate::with_time(int64_t seconds) const {
  return with_constant("_time", seconds);
}

ChatTemplate ChatTemplate::with_constant(const char* name, Json value) const {
  Json constants = *constants_;
  constants[name] = std::move(value);
  ChatTemplate copy = *this;
  copy.constants_ = std::make_shared<const Json>(std::move(constants));
  return copy;
}

std::string ChatTemplate::render(const Json& messages, bool add_generation_prompt) const {
  return render(messages, RenderOptions{.add_generation_prompt = add_generation_prompt});
}

std::string ChatTemplate::render(std::span<const ChatMessage> messages,
                                 bool add_generation_prompt) const {
  return render(messages_json(messages), add_generation_prompt);
}

std::string ChatTemplate::sample(const Json& messages, const RenderOptions& options) const {
  try {
    return render(messages, options);
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace shardlm
