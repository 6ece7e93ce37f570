#include "serve/anthropic/messages.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "serve/anthropic/signature.h"
#include "text/chat/chat_messages.h"

namespace shardlm::serve::anthropic {
namespace {

constexpr size_t max_blocks = 16384;

// Claude Code's. It differs from one request to another, and comes before all that they share.
constexpr std::string_view billing_line_start = "x-anthropic-billing-header:";

// A string stands for a text block.
std::vector<Field> blocks_of(const Field& content) {
  if (content && content.json()->is_string()) return {content};
  if (content && !content.json()->is_array()) {
    content.refuse("must be a string or a list of blocks", chat::ErrorKind::invalid_type);
  }
  return content.items(max_blocks);
}

std::string type_of(const Field& block) {
  return block.required().json()->is_string() ? "text" : *block["type"].required().text();
}

// What Anthropic's own servers did or hid in an earlier turn.
bool is_anthropics_own(std::string_view type) {
  return type.ends_with("_tool_use") || type.ends_with("_tool_result") ||
         type == "redacted_thinking" || type == "fallback";
}

void add_line(std::string& text, std::string_view line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

class HistoryReader {
 public:
  explicit HistoryReader(const Tools& tools) : tools_(tools) {}

  History read(const Field& body) {
    read_system_prompt(body["system"]);
    const std::vector<Field> messages = body["messages"].required().items(max_messages);
    size_t last_question = 0;
    for (size_t index = 0; index < messages.size(); ++index) {
      if (role_of(messages[index]) == "user") last_question = index;
    }
    for (size_t index = 0; index < messages.size(); ++index)
      read_message(messages[index], /*is_past=*/index < last_question);
    if (turn_.role == "assistant" && turn_.calls.empty()) {
      if (!turn_.thought.empty()) history_.prefill = Continued::thought;
      if (!turn_.text.empty()) history_.prefill = Continued::content;
    }
    end_turn();
    if (messages.empty() || history_.messages.empty()) {
      body["messages"].refuse("must have at least one message with content");
    }
    return std::move(history_);
  }

 private:
  // Consecutive messages of one role.
  struct Turn {
    std::string role;
    std::string text;
    std::string thought;
    Json calls = Json::array();
  };

  static std::string role_of(const Field& message) {
    return *message["role"].required().one_of({"user", "assistant", "system"});
  }

  void read_system_prompt(const Field& system) {
    std::string text = text_of_all(system, /*is_result=*/false);
    if (text.starts_with(billing_line_start)) {
      text.erase(0, std::min(text.find('\n'), text.size() - 1) + 1);
    }
    add_text("system", text);
  }

  void read_message(const Field& message, bool is_past) {
    const std::string role = role_of(message);
    if (role == "system") {
      if (auto effort = read_effort(message["output_config"])) history_.effort = std::move(effort);
      const auto clear_at = message["clear_at"].one_of({"never", "next_user_message"});
      if (clear_at == "next_user_message" && is_past) return;
    } else {
      message["content"].required();
    }
    for (const Field& block : blocks_of(message["content"])) {
      const std::string type = type_of(block);
      if (role == "user" && type == "tool_result") {
        read_result(block);
      } else if (role == "assistant" && type == "tool_use") {
        read_call(block);
      } else if (role == "assistant" && type == "thinking") {
        read_thought(block);
      } else if (!is_anthropics_own(type)) {
        add_text(role, text_of(block, /*is_result=*/false));
      }
    }
  }

  void read_result(const Field& block) {
    std::string text = text_of_all(block["content"], /*is_result=*/true);
    // No template has a place for that flag.
    if (block["is_error"].flag() == true) text.insert(0, "Error: ");
    end_turn();
    history_.messages.push_back({{"role", "tool"},
                                 {"tool_call_id", *block["tool_use_id"].required().text()},
                                 {"content", std::move(text)}});
  }

  void read_call(const Field& block) {
    Json function{{"name", *block["name"].required().text()},
                  {"arguments", block["input"].object()}};
    turn_of("assistant")
        .calls.push_back({{"id", *block["id"].required().text()},
                          {"type", "function"},
                          {"function", std::move(function)}});
  }

  void read_thought(const Field& block) {
    std::string thought = *block["thinking"].required().text();
    if (thought.empty()) thought = thought_in(block["signature"].text().value_or(""));
    if (!thought.empty()) add_line(turn_of("assistant").thought, thought);
  }

  // Parsing has limited how deep this goes.
  std::string text_of_all(const Field& content, bool is_result) {
    std::string text;
    for (const Field& block : blocks_of(content))
      add_line(text, text_of(block, is_result));
    return text;
  }

  std::string text_of(const Field& block, bool is_result) {
    if (block.required().json()->is_string()) return *block.text();
    const std::string type = type_of(block);
    if (type == "text") return *block["text"].required().text();
    if (type == "compaction") return block["content"].text().value_or("");
    if (type == "tool_reference") return offer(*block["tool_name"].required().text());
    if (type == "tool_addition" && block["tool"]["name"])
      return offer(*block["tool"]["name"].text());
    if (type == "tool_removal" && block["tool"]["name"]) {
      return fmt::format("You can no longer call the tool {}.", *block["tool"]["name"].text());
    }
    if (type == "search_result") {
      return titled(block["title"], block["source"], text_of_all(block["content"], is_result));
    }
    if (type == "document") {
      const Field source = block["source"];
      const std::string kind = *source["type"].required().text();
      if (kind == "text" || kind == "content") {
        const Field content = source[kind == "text" ? "data" : "content"];
        return titled(block["title"], block["context"], text_of_all(content, is_result));
      }
    }
    return note_in_place_of(block, type, is_result);
  }

  static std::string titled(const Field& title, const Field& origin, std::string_view body) {
    std::string text = title.text().value_or("");
    add_line(text, origin.text().value_or(""));
    add_line(text, body);
    return text;
  }

  // Once, or a short request could make a huge prompt.
  std::string offer(const std::string& name) {
    const auto found = tools_.descriptions.find(name);
    const bool is_new = found != tools_.descriptions.end() && offered_.insert(name).second;
    return fmt::format("You can now call this tool: {}", is_new ? found->second : name);
  }

  // An agent sends all its history with every turn, so to refuse a picture would end its session.
  std::string note_in_place_of(const Field& block, std::string_view type, bool is_result) const {
    const bool is_media = type == "image" || type == "document";
    if (is_result || (is_media && !tools_.listed.empty())) {
      return fmt::format("[{} left out: this model reads only text]", is_media ? type : "content");
    }
    block["type"].refuse(
        fmt::format(R"(is "{}", {})", printable(type),
                    is_media ? "but this server reads only text" : "which cannot stand here"),
        chat::ErrorKind::unsupported);
  }

  // An empty message makes no turn, as some templates refuse one.
  void add_text(const std::string& role, std::string_view text) {
    if (!text.empty()) add_line(turn_of(role).text, text);
  }

  Turn& turn_of(const std::string& role) {
    if (turn_.role != role) end_turn();
    turn_.role = role;
    return turn_;
  }

  void end_turn() {
    Turn turn = std::exchange(turn_, {});
    if (turn.role.empty()) return;
    Json message{{"role", std::move(turn.role)}, {"content", std::move(turn.text)}};
    if (!turn.thought.empty()) message["reasoning_content"] = std::move(turn.thought);
    if (!turn.calls.empty()) message["tool_calls"] = std::move(turn.calls);
    history_.messages.push_back(std::move(message));
  }

  const Tools& tools_;
  std::set<std::string> offered_;
  Turn turn_;
  History history_;
};

}  // namespace

History read_history(const Field& body, const Tools& tools) {
  return HistoryReader(tools).read(body);
}

std::optional<std::string> read_effort(const Field& output_config) {
  return output_config["effort"].one_of({"low", "medium", "high", "xhigh", "max"});
}

}  // namespace shardlm::serve::anthropic
