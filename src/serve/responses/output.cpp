#include "serve/responses/output.h"

#include <utility>

#include "formats/json/json_member.h"
#include "serve/responses/messages.h"

namespace shardlm::serve::responses {
namespace {

using Kind = ReplyPiece::Kind;

// Empty if a limit has cut them, so that no client runs half a patch.
Json whole_arguments(std::string_view text) {
  try {
    return parse_json(text, "arguments");
  } catch (const InputError&) {
    return Json::object();
  }
}

}  // namespace

// The API's names for one kind of item, and for its events.
struct OutputBuilder::ItemForm {
  std::string_view type;
  std::string_view id_prefix;
  // The member that holds its text. With a `part_type`, that is a list of one such part.
  const char* member;
  // Without ".delta" or ".done". Empty if it has no events of its own.
  std::string_view text_event;
  std::string_view part_type = {};
  std::string_view part_event = "response.content_part";
  const char* part_index = "content_index";

  bool has_part() const { return !part_type.empty(); }
  bool is_message() const { return type == "message"; }
  // Then the client gets something else than the JSON that the model writes.
  bool is_translated() const { return !has_part() && type != "function_call"; }
};

const OutputBuilder::ItemForm& OutputBuilder::form_for(const chat::Event& event) const {
  static constexpr ItemForm message{"message", "msg", "content", "response.output_text",
                                    "output_text"};
  static constexpr ItemForm thought{"reasoning", "rs", "content", "response.reasoning_text",
                                    "reasoning_text"};
  static constexpr ItemForm summary{"reasoning",    "rs",
                                    "summary",      "response.reasoning_summary_text",
                                    "summary_text", "response.reasoning_summary_part",
                                    "summary_index"};
  static constexpr ItemForm function{"function_call", "fc", "arguments",
                                     "response.function_call_arguments"};
  static constexpr ItemForm custom{"custom_tool_call", "ctc", "input",
                                   "response.custom_tool_call_input"};
  static constexpr ItemForm search{"tool_search_call", "tsc", "arguments", ""};

  if (event.kind == Kind::content) return message;
  if (event.kind == Kind::reasoning) return form_.thought_is_summary ? summary : thought;
  const ToolKind kind = form_.tools.at(event.text).kind;
  if (kind == ToolKind::search) return search;
  return kind == ToolKind::custom ? custom : function;
}

void OutputBuilder::add(const chat::Event& event, const Send& send) {
  if (event.kind == Kind::call) {
    add_held(send);
    open(event, send);
  } else if (event.kind != Kind::arguments && open_ != nullptr && !open_->has_part()) {
    held_.push_back(event);
  } else {
    add_text(event, send);
  }
}

void OutputBuilder::finish(std::string_view status, const Send& send) {
  add_held(send);
  close(status, send);
}

void OutputBuilder::add_text(const chat::Event& event, const Send& send) {
  if (event.kind != Kind::arguments && open_ != &form_for(event)) open(event, send);
  text_ += event.text;
  if (!open_->is_translated()) send_delta(event.text, send);
}

void OutputBuilder::add_held(const Send& send) {
  for (const chat::Event& event : std::exchange(held_, {}))
    add_text(event, send);
}

void OutputBuilder::open(const chat::Event& event, const Send& send) {
  close("completed", send);
  open_ = &form_for(event);
  item_ = {{"id", item_id(open_->id_prefix, response_id_, items_.size())},
           {"type", open_->type},
           {"status", "in_progress"}};
  item_[open_->member] = open_->has_part() ? Json::array() : Json("");
  if (event.kind == Kind::content) {
    item_["role"] = "assistant";
  } else if (event.kind == Kind::reasoning) {
    item_["summary"] = Json::array();
  } else {
    const ClientTool& tool = form_.tools.at(event.text);
    item_["call_id"] = event.call_id;
    if (tool.kind == ToolKind::search) {
      item_.update({{"execution", "client"}, {"arguments", Json::object()}});
    } else {
      item_["name"] = tool.name;
    }
    if (!tool.name_space.empty()) item_["namespace"] = tool.name_space;
  }
  send("response.output_item.added", {{"output_index", items_.size()}, {"item", item_}});
  if (open_->has_part()) {
    send(fmt::format("{}.added", open_->part_event), placed({{"part", part()}}));
  }
}

void OutputBuilder::close(std::string_view status, const Send& send) {
  if (open_ == nullptr) return;
  const std::string text_done = fmt::format("{}.done", open_->text_event);
  if (open_->has_part()) {
    send(text_done, placed({{"text", text_}}));
    send(fmt::format("{}.done", open_->part_event), placed({{"part", part()}}));
    item_[open_->member].push_back(part());
    if (!open_->is_message() && form_.has_encrypted_content) {
      item_["encrypted_content"] = std::string(plain_thought_prefix) + text_;
    }
  } else if (!open_->is_translated()) {
    send(text_done, placed({{"name", item_["name"]}, {"arguments", text_}}));
    item_["arguments"] = text_;
  } else if (open_->text_event.empty()) {
    item_["arguments"] = whole_arguments(text_);
  } else {
    const Json arguments = whole_arguments(text_);
    if (const std::string* input = find_string(arguments, custom_input)) {
      send_delta(*input, send);
      item_["input"] = *input;
    }
    send(text_done, placed({{"input", item_["input"]}}));
  }
  item_["status"] = status;
  send("response.output_item.done", {{"output_index", items_.size()}, {"item", item_}});
  items_.push_back(std::move(item_));
  text_.clear();
  open_ = nullptr;
}

void OutputBuilder::send_delta(const std::string& text, const Send& send) const {
  send(fmt::format("{}.delta", open_->text_event), placed({{"delta", text}}));
}

Json OutputBuilder::part() const {
  Json part{{"type", open_->part_type}, {"text", text_}};
  if (open_->is_message()) part["annotations"] = Json::array();
  return part;
}

Json OutputBuilder::placed(const Json& fields) const {
  Json event{{"item_id", item_["id"]}, {"output_index", items_.size()}};
  if (open_->has_part()) event[open_->part_index] = 0;
  event.update(fields);
  if (open_->is_message() && !fields.contains("part")) event["logprobs"] = Json::array();
  return event;
}

}  // namespace shardlm::serve::responses
