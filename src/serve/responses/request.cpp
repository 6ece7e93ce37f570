#include "serve/responses/request.h"

#include <array>
#include <memory>
#include <utility>

#include "serve/request_fields.h"
#include "serve/responses/messages.h"

namespace shardlm::serve::responses {
namespace {

constexpr size_t max_items = 16384;
constexpr size_t max_included = 64;
constexpr size_t max_metadata_keys = 16;
// Of a request with all that it refers to.
constexpr size_t max_conversation_bytes = 16 * mebibyte;

constexpr std::string_view use_chat = "use /v1/chat/completions";

// Fields that would change the reply, each with what to do instead.
constexpr auto unsupported = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"background", "use stream"},
    {"context_management", "shorten the input in the client"},
    {"conversation", "use previous_response_id"},
    {"prompt", "use instructions and input"},
    {"top_logprobs", use_chat},
    // Those of Chat Completions
    {"frequency_penalty", use_chat},
    {"logit_bias", use_chat},
    {"max_completion_tokens", "use max_output_tokens"},
    {"max_tokens", "use max_output_tokens"},
    {"messages", "use input"},
    {"presence_penalty", use_chat},
    {"reasoning_effort", "use reasoning.effort"},
    {"response_format", "use text.format"},
    {"stop", use_chat},
});

[[noreturn]] void refuse_unsupported(const Field& field, std::string_view remedy) {
  field.refuse(fmt::format("is not supported here; {}", remedy), chat::ErrorKind::unsupported);
}

bool is_turned_on(const Field& field) {
  return field && !field.json()->empty() && *field.json() != false && *field.json() != 0;
}

std::optional<std::string> read_format(const Field& format) {
  if (!format) return std::nullopt;
  const auto type = format["type"].required().one_of({"text", "json_object", "json_schema"});
  if (type == "text") return std::nullopt;
  return type == "json_object" ? std::string(any_object_schema) : format["schema"].object().dump();
}

// Gathers a conversation's items from a request, and from the stored responses that it names.
class ItemReader {
 public:
  ItemReader(Store& store, std::string cache_salt, size_t request_bytes, MessageBuilder& messages)
      : store_(store),
        cache_salt_(std::move(cache_salt)),
        bytes_(request_bytes),
        messages_(messages) {}

  void add_previous(const Field& id) {
    const auto previous = store_.find(*id.text(), cache_salt_);
    if (!previous) refuse_absent(id);
    for (const Json& item : parse_stored(previous->conversation, id))
      add(Field(item), /*is_last=*/false);
  }

  void add_input(const Field& input) {
    if (input && input.json()->is_string()) {
      const Json message{{"role", "user"}, {"content", *input.json()}};
      add(Field(message), /*is_last=*/true);
      return;
    }
    const std::vector<Field> items = input.items(max_items);
    for (const Field& item : items) {
      const auto type = item["type"].text();
      if (type == "item_reference" || (!type && item["id"] && !item["role"])) {
        add_referred(item["id"]);
      } else {
        add(item, &item == &items.back());
      }
    }
  }

  Json take() { return std::move(items_); }

 private:
  void add(const Field& item, bool is_last) {
    messages_.add_item(item, is_last);
    items_.push_back(*item.json());
  }

  void add_referred(const Field& field) {
    const std::string id = *field.required().text();
    const auto response = store_.find(response_id_in(id), cache_salt_);
    if (!response || !response->output.contains(id)) refuse_absent(field);
    const Json item = parse_stored(response->output.at(id), field);
    add(Field(item), /*is_last=*/false);
  }

  Json parse_stored(const std::string& text, const Field& id) {
    bytes_ += text.size();
    if (bytes_ > max_conversation_bytes) {
      id.refuse(fmt::format("makes a conversation of more than {} bytes, the limit",
                            max_conversation_bytes));
    }
    return Json::parse(text);
  }

  [[noreturn]] static void refuse_absent(const Field& id) {
    id.refuse(fmt::format(R"("{}" is not found: it was not stored, has made room for newer ones, )"
                          "or has another cache_salt; send the whole conversation as input",
                          printable(*id.text())),
              chat::ErrorKind::other);
  }

  Store& store_;
  std::string cache_salt_;
  size_t bytes_;
  MessageBuilder& messages_;
  Json items_ = Json::array();
};

// The rest of what can be included comes from OpenAI's own tools.
bool includes_encrypted_content(const Field& include) {
  bool is_included = false;
  for (const Field& item : include.items(max_included)) {
    const std::string name = *item.required().text();
    if (name == "message.output_text.logprobs") refuse_unsupported(item, use_chat);
    is_included = is_included || name == "reasoning.encrypted_content";
  }
  return is_included;
}

Json repeated_settings(const Field& body) {
  for (const auto& [key, value] : body["metadata"].members(max_metadata_keys))
    value.required().text();
  body["prompt_cache_key"].text();
  Json settings{{"instructions", nullptr},
                {"max_output_tokens", nullptr},
                {"metadata", Json::object()},
                {"parallel_tool_calls", true},
                {"previous_response_id", nullptr},
                {"prompt_cache_key", nullptr},
                {"reasoning", nullptr},
                {"store", true},
                {"temperature", nullptr},
                {"text", {{"format", {{"type", "text"}}}}},
                {"tool_choice", "auto"},
                {"tools", Json::array()},
                {"top_p", nullptr}};
  for (const auto& [name, value] : settings.items()) {
    if (const Field given = body[name]) value = *given.json();
  }
  settings["truncation"] = "disabled";
  return settings;
}

}  // namespace

ResponseRequest read_request(std::string_view bytes, Store& store) {
  const auto json = read_body(bytes);
  const Field body(*json);
  for (const auto& [name, remedy] : unsupported) {
    if (is_turned_on(body[name])) refuse_unsupported(body[name], remedy);
  }
  ResponseRequest asked;
  asked.request.model = read_model(body);
  chat::ReplyOptions& options = asked.request.options = read_common_options(body);
  options.max_tokens = body["max_output_tokens"].integer({1, unbounded});
  options.schema = read_format(body["text"]["format"]);
  asked.stream = body["stream"].flag().value_or(false);
  const Field reasoning = body["reasoning"];
  asked.form.thought_is_summary = reasoning["summary"].text().value_or("none") != "none";
  asked.form.has_encrypted_content = includes_encrypted_content(body["include"]);
  asked.form.tools.add(body["tools"]);

  MessageBuilder messages(asked.form.tools);
  const std::string instructions = body["instructions"].text().value_or("");
  if (!instructions.empty()) messages.add_text("system", instructions);
  ItemReader items(store, options.cache_salt, bytes.size(), messages);
  if (const Field previous = body["previous_response_id"]) {
    items.add_previous(previous);
  } else {
    body["input"].required();
  }
  items.add_input(body["input"]);
  if (body["store"].flag().value_or(true)) asked.conversation = items.take();

  const auto chat = std::make_shared<Json>(Json::object());
  (*chat)["messages"] = messages.take();
  if ((*chat)["messages"].empty()) body["input"].refuse("must have at least one message");
  if (const Field variables = body["chat_template_kwargs"]) {
    (*chat)["chat_template_kwargs"] = *variables.json();
  }
  asked.form.tools.write(body["tool_choice"], *chat);
  const Field translated(*chat);
  ChatInputs inputs{.messages = translated["messages"].json(),
                    .tools = translated["tools"].json(),
                    .tool_choice = translated["tool_choice"].json(),
                    .chat_template_kwargs = translated["chat_template_kwargs"].json(),
                    .reasoning_effort = reasoning["effort"].text(),
                    .parallel_tool_calls = body["parallel_tool_calls"].flag().value_or(true)};
  asked.request.input = chat::Conversation{std::move(inputs), chat};
  asked.settings = repeated_settings(body);
  return asked;
}

}  // namespace shardlm::serve::responses
