#include "serve/anthropic/requests.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "serve/anthropic/messages.h"
#include "serve/anthropic/tools.h"
#include "serve/request_fields.h"

namespace shardlm::serve::anthropic {
namespace {

struct Thinking {
  bool is_on = false;
  std::optional<int64_t> budget;
  bool is_shown = true;
};

Thinking read_thinking(const Field& field) {
  if (!field) return {};
  const auto type = field["type"].required().one_of({"enabled", "adaptive", "disabled"});
  // Some models have no other way to turn it off.
  if (type == "disabled") return {.budget = 0};
  Thinking thinking{.is_on = true};
  if (type == "enabled")
    thinking.budget = field["budget_tokens"].required().integer({0, unbounded});
  thinking.is_shown = field["display"].one_of({"summarized", "omitted", "updates"}) != "omitted";
  return thinking;
}

std::optional<std::string> read_format(const Field& body) {
  // The second is the field's name in the beta.
  const Field format =
      body["output_config"]["format"] ? body["output_config"]["format"] : body["output_format"];
  if (!format) return std::nullopt;
  format["type"].required().one_of({"json_schema"});
  return format["schema"].object().dump();
}

Json read_tool_choice(const Field& field) {
  if (!field) return nullptr;
  const std::string type = *field["type"].required().one_of({"auto", "any", "tool", "none"});
  if (type != "tool") return type == "any" ? "required" : type;
  return {{"type", "function"}, {"function", {{"name", *field["name"].required().text()}}}};
}

chat::Request translate(const Field& body, const Thinking& thinking) {
  Tools tools = read_tools(body["tools"]);
  History history = read_history(body, tools);
  const auto effort = read_effort(body["output_config"]);

  const auto storage = std::make_shared<Json>(Json::array());
  // A pointer to an item lasts only while the list does not move.
  storage->get_ref<Json::array_t&>().reserve(5);
  const auto keep = [&](Json value) { return &storage->emplace_back(std::move(value)); };
  ChatInputs inputs{.messages = keep(std::move(history.messages)),
                    .tools = keep(std::move(tools.listed)),
                    .tool_choice = keep(read_tool_choice(body["tool_choice"])),
                    .continue_final_message = history.prefill,
                    .unlisted_tools = keep(std::move(tools.deferred))};
  inputs.parallel_tool_calls = body["tool_choice"]["disable_parallel_tool_use"].flag() != true;
  if (thinking.is_on) {
    inputs.chat_template_kwargs = keep({{"enable_thinking", true}});
    inputs.reasoning_effort = history.effort ? history.effort : effort;
  } else {
    inputs.reasoning_effort = "none";
  }
  return {.input = chat::Conversation{std::move(inputs), storage}, .model = read_model(body)};
}

}  // namespace

MessageRequest read_message_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  const Thinking thinking = read_thinking(body["thinking"]);
  chat::Request request = translate(body, thinking);
  chat::ReplyOptions& options = request.options = read_common_options(body);
  options.max_tokens = body["max_tokens"].required().integer({0, unbounded});
  options.stop_strings = read_stop_strings(body["stop_sequences"]);
  options.schema = read_format(body);
  options.thought_budget = thinking.budget;
  return {.request = std::move(request),
          .stream = body["stream"].flag().value_or(false),
          .shows_thoughts = thinking.is_shown};
}

chat::Request read_count_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  return translate(body, read_thinking(body["thinking"]));
}

}  // namespace shardlm::serve::anthropic
