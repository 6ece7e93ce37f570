// A reply starts where the conversation before it ends, with a generation prompt, and ends where
// the conversation up to it does. But those shorter conversations need not render as a prefix of
// the whole: Qwen3 drops earlier reasoning, and Mistral moves the system prompt and the tools. So
// each message's content gets a mark at its end, and two renderings are compared only from the last
// mark that they share.

#include "text/reply_spans.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "formats/characters.h"
#include "formats/json_object.h"
#include "text/marked_text.h"

namespace shardlm {
namespace {

// Other labels are the numbers of messages.
constexpr int64_t no_label = -1;
constexpr int64_t generation_begin = -2;
constexpr int64_t generation_end = -3;
constexpr int64_t stand_in = -4;

bool is_reply(const Json& message) {
  return message.at("role") == "assistant";
}

bool is_left_out(const Json& message) {
  return is_reply(message) && message.value("weight", Json()) == 0;
}

Range range_of(size_t begin, size_t end) {
  return {static_cast<int64_t>(begin), static_cast<int64_t>(end)};
}

// What a template writes after a last reply's content.
struct Closing {
  std::string end_of_turn;
  // What a model does not write, having stopped.
  std::string rest;
};

// How far into the whole conversation's text a shorter one's reaches.
struct Reach {
  size_t offset = 0;
  bool is_complete = false;
  // Of the mark from which they were compared.
  int64_t label = no_label;
};

class ReplyFinder {
 public:
  ReplyFinder(const ChatTemplate& chat_template, const Tokenizer& tokenizer, const ChatRow& row,
              std::string_view text)
      : template_(chat_template),
        tokenizer_(tokenizer),
        tools_(row.tools.get()),
        text_(text),
        marker_(text),
        messages_(prepare_messages(*row.messages)) {}

  std::vector<Range> find(size_t limit) {
    require_unusual_roles();
    // A first message answers nothing, and templates cannot render the empty prompt before it.
    const auto first_reply = std::find_if(messages_.begin() + 1, messages_.end(), is_reply);
    if (first_reply == messages_.end()) return {};
    const size_t first = first_reply - messages_.begin();
    closing_ = find_closing(first);
    mark_contents();

    std::vector<Range> spans = generation_blocks();
    // Blocks do not say which message they belong to.
    if (!spans.empty() && std::ranges::none_of(messages_, is_left_out)) return spans;
    spans.clear();
    for (size_t index = first; index < messages_.size(); ++index) {
      if (!is_reply(messages_[index]) || is_left_out(messages_[index])) continue;
      const size_t begin = reply_begin(index);
      if (begin >= limit) break;
      spans.push_back(range_of(begin, reply_end(index, begin)));
      require_tool_calls(index, text_.substr(begin, spans.back().size()));
    }
    return spans;
  }

 private:
  Json first_messages(size_t count) const {
    return Json::array_t(messages_.begin(), messages_.begin() + static_cast<ptrdiff_t>(count));
  }

  MarkedText render(const Json& messages, bool add_generation_prompt) const {
    return marker_.take_marks(template_.render(
        messages, RenderOptions{.add_generation_prompt = add_generation_prompt, .tools = tools_}));
  }

  // The conversation with just a mark, its last, in the place of a reply.
  MarkedText render_stand_in(size_t reply, bool is_last) const {
    Json messages = first_messages(reply);
    messages.push_back({{"role", "assistant"}, {"content", marker_.mark(stand_in)}});
    if (!is_last) messages.push_back({{"role", "user"}, {"content", "?"}});
    MarkedText probe = render(messages, false);
    if (probe.marks.empty() || probe.marks.back().label != stand_in) refuse(reply);
    return probe;
  }

  Closing find_closing(size_t reply) const {
    const MarkedText probe = render_stand_in(reply, /*is_last=*/true);
    const std::string text = probe.text.substr(probe.marks.back().offset);
    const auto tokens = tokenizer_.locate(text, /*add_special_tokens=*/false, text.size() + 1);
    const auto special = std::ranges::find_if(
        tokens, [&](const LocatedToken& token) { return tokenizer_.is_hidden(token.id); });
    size_t size = trim_end(text).empty() ? text.size() : trim_end(text).size();
    if (special != tokens.end()) size = special->end;
    return {.end_of_turn = text.substr(0, size), .rest = text.substr(size)};
  }

  // A template that looks at how contents end may be misled by marks, and then gets none.
  void mark_contents() {
    Json marked = messages_;
    for (size_t index = 0; index < marked.size(); ++index) {
      if (marked[index].at("role") == "system" || !marked[index].contains("content")) continue;
      auto* content = marked[index]["content"].get_ptr<std::string*>();
      // Templates ask whether a reply has any content beside its tool calls.
      if (content == nullptr || (is_reply(marked[index]) && trim(*content).empty())) continue;
      content->insert(trim_end(*content).size(), marker_.mark(static_cast<int64_t>(index)));
    }
    whole_ = render_whole(marked);
    if (whole_.text == text_) {
      messages_ = std::move(marked);
      return;
    }
    whole_ = render_whole(messages_);
    if (whole_.text != text_) whole_.marks.clear();
  }

  MarkedText render_whole(const Json& messages) const {
    return marker_.take_marks(
        template_.render(messages, RenderOptions{.tools = tools_,
                                                 .generation_begin = marker_.mark(generation_begin),
                                                 .generation_end = marker_.mark(generation_end)}));
  }

  // A block that stops just short of the end of the turn is taken through it.
  std::vector<Range> generation_blocks() const {
    std::vector<Range> spans;
    size_t begin = 0;
    for (const auto& [label, offset] : whole_.marks) {
      if (label == generation_begin) begin = offset;
      if (label != generation_end) continue;
      const std::string_view ending = trim(closing_.end_of_turn);
      const std::string_view after = trim_start(text_.substr(offset));
      const bool stops_short = !ending.empty() && after.starts_with(ending);
      spans.push_back(
          range_of(begin, stops_short ? text_.size() - after.size() + ending.size() : offset));
    }
    return spans;
  }

  Reach reach_of(const MarkedText& part) const {
    Mark shared{.label = no_label};
    size_t offset = 0;
    for (const Mark& mark : part.marks | std::views::reverse) {
      if (const Mark* same = whole_.find(mark.label)) {
        shared = mark;
        offset = same->offset;
        break;
      }
    }
    const std::string_view tail =
        std::string_view(part.text).substr(std::min(shared.offset, part.text.size()));
    const size_t common = common_start(tail, text_.substr(offset));
    return {.offset = offset + common, .is_complete = common == tail.size(), .label = shared.label};
  }

  size_t reply_begin(size_t index) const {
    const Json before = first_messages(index);
    MarkedText prompt = render(before, true);
    const Reach reach = reach_of(prompt);
    if (reach.is_complete) return reach.offset;

    // A generation prompt may go on where the reply does not, as by opening a think block. What
    // comes before the generation prompt must still be there.
    prompt.text.resize(common_start(prompt.text, render(before, false).text));
    if (!reach_of(prompt).is_complete) refuse(index);
    // The reply's first characters may match by chance, which those of a stand-in cannot.
    MarkedText probe = render_stand_in(index, /*is_last=*/false);
    probe.text.resize(probe.marks.back().offset);
    probe.marks.pop_back();
    return std::min(reach.offset, reach_of(probe).offset);
  }

  size_t reply_end(size_t index, size_t begin) const {
    MarkedText turn = render(first_messages(index + 1), false);
    if (turn.text.ends_with(closing_.rest)) {
      turn.text.resize(turn.text.size() - closing_.rest.size());
    }
    const Reach reach = reach_of(turn);
    if (reach.is_complete || std::cmp_equal(reach.label, index)) return reach.offset;

    // A rewritten turn with no mark of its own, such as a tool call, ends before the next mark.
    const auto next = std::ranges::find_if(
        whole_.marks, [&](const Mark& mark) { return mark.label >= 0 && mark.offset > begin; });
    const size_t bound = next == whole_.marks.end() ? text_.size() : next->offset;
    const size_t found = text_.substr(0, bound).find(closing_.end_of_turn, begin);
    if (found == std::string_view::npos || trim(closing_.end_of_turn).empty()) refuse(index);
    return found + closing_.end_of_turn.size();
  }

  // Many templates skip a message whose role they do not know, as after a slip of the pen.
  void require_unusual_roles() const {
    std::set<std::string> known{"system", "user", "assistant", "tool"};
    for (size_t index = 0; index < messages_.size(); ++index) {
      const auto& role = messages_[index].at("role").get_ref<const std::string&>();
      if (!known.insert(role).second) continue;
      Json messages = messages_;
      messages[index]["content"] = marker_.mark(stand_in);
      if (render(messages, false).marks.empty()) {
        throw InputError(
            R"(the chat template leaves out messages[{}], whose role is "{}". The usual roles are )"
            "system, user, assistant and tool",
            index, printable(role));
      }
    }
  }

  // A template that knows no tools would teach the model an empty reply.
  void require_tool_calls(size_t index, std::string_view reply) const {
    const Json::json_pointer first_name("/tool_calls/0/function/name");
    if (!messages_[index].contains(first_name)) return;
    const auto* name = messages_[index].at(first_name).get_ptr<const std::string*>();
    if (name == nullptr || reply.find(*name) != std::string_view::npos) return;
    throw InputError(
        "the chat template leaves out the tool call of messages[{}]. Give --chat-template one that "
        "writes tool calls",
        index);
  }

  [[noreturn]] static void refuse(size_t index) {
    throw InputError(
        "cannot tell where the chat template puts messages[{}]. Give --chat-template a copy with "
        "each reply between {{% generation %}} and {{% endgeneration %}}",
        index);
  }

  const ChatTemplate& template_;
  const Tokenizer& tokenizer_;
  const Json* tools_;
  std::string_view text_;
  Marker marker_;
  Json messages_;
  Closing closing_;
  MarkedText whole_;
};

}  // namespace

std::vector<Range> find_reply_spans(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                    const ChatRow& row, std::string_view text, size_t limit) {
  return ReplyFinder(chat_template, tokenizer, row, text).find(limit);
}

}  // namespace shardlm
