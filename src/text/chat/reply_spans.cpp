// A reply's prompt is the conversation before it, with a generation prompt, and its turn is what
// the template writes of it as the last message. The first rendering need not be a prefix of the
// second: Mistral moves the system prompt and the tools. Then each message's content gets a mark at
// its end, and the two are compared only from the last mark that they share.

#include "text/chat/reply_spans.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "text/chat/template_check.h"
#include "text/chat/template_dialect.h"
#include "text/reply/reply_form.h"

namespace shardlm {
namespace {

// Marks ride through a chat template inside its text, to show where things end up.
struct Mark {
  int64_t label = 0;
  // In the text without its marks.
  size_t offset = 0;
};

struct MarkedText {
  std::string text;
  std::vector<Mark> marks;

  // The last with that label, or null.
  const Mark* find(int64_t label) const {
    const auto found = std::ranges::find(marks.rbegin(), marks.rend(), label, &Mark::label);
    return found == marks.rend() ? nullptr : &*found;
  }
};

class Marker {
 public:
  // Its marks cannot be mistaken for anything in `text`. Unicode keeps U+FDD0 to U+FDEF for a
  // program's own use.
  explicit Marker(std::string_view text) : delimiter_("\xEF\xB7\x90") {
    while (text.find(delimiter_) != std::string_view::npos) {
      if (delimiter_.back() == '\xAF') {
        throw InputError("the messages hold every noncharacter from U+FDD0 to U+FDEF; remove one");
      }
      ++delimiter_.back();
    }
  }

  std::string mark(int64_t label) const { return fmt::format("{0}{1}{0}", delimiter_, label); }

  MarkedText take_marks(std::string_view text) const {
    MarkedText marked;
    for (bool is_label = false; !text.empty(); is_label = !is_label) {
      const std::string_view piece = text.substr(0, text.find(delimiter_));
      if (is_label) {
        Mark& mark = marked.marks.emplace_back(Mark{.offset = marked.text.size()});
        std::from_chars(piece.begin(), piece.end(), mark.label);
      } else {
        marked.text += piece;
      }
      text.remove_prefix(std::min(piece.size() + delimiter_.size(), text.size()));
    }
    return marked;
  }

 private:
  std::string delimiter_;
};

// Other labels are the numbers of messages.
constexpr int64_t generation_begin = -2;
constexpr int64_t generation_end = -3;
constexpr int64_t stand_in = -4;

bool is_reply(const Json& message) {
  return message.at("role") == "assistant";
}

bool is_left_out(const Json& message) {
  return is_reply(message) && member_or_null(message, "weight") == 0;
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

// How far into a conversation's text a shorter one's reaches.
struct Reach {
  size_t offset = 0;
  bool is_complete = false;
};

Reach reach_of(const MarkedText& part, const MarkedText& whole) {
  size_t part_offset = 0;
  size_t offset = 0;
  for (const Mark& mark : part.marks | std::views::reverse) {
    if (const Mark* same = whole.find(mark.label)) {
      part_offset = mark.offset;
      offset = same->offset;
      break;
    }
  }
  const std::string_view tail =
      std::string_view(part.text).substr(std::min(part_offset, part.text.size()));
  const size_t common = common_start(tail, std::string_view(whole.text).substr(offset));
  return {.offset = offset + common, .is_complete = common == tail.size()};
}

// Some templates strip every reply's reasoning, though their model writes it, and some open a
// thought in the generation prompt. Returns false if there is no place for this reasoning.
bool write_thought(std::string_view reasoning, std::string_view prompt, LearnedText& turn) {
  const auto holds_thought = turn.text.find(think_end) != std::string::npos;
  if (holds_thought || trim_end(prompt).ends_with(think_end)) return false;
  const bool is_open = trim_end(prompt).ends_with(think_begin);
  turn.text = fmt::format("{}{}\n{}\n\n{}", is_open ? "" : fmt::format("{}\n", think_begin),
                          reasoning, think_end, trim_start(turn.text));
  turn.spans = {range_of(0, turn.text.size())};
  return true;
}

// The same for Gemma 4. `reasoning` is what the turn lacks, and may be empty.
void write_gemmas_thought(std::string_view reasoning, std::string_view prompt, LearnedText& turn) {
  const bool is_open = trim_end(prompt).ends_with(gemmas_thought.begin);
  const std::string opening = fmt::format("{}\n", gemmas_thought.begin);
  const bool has_thought = turn.text.find(gemmas_thought.end) != std::string::npos;
  if (is_open && turn.text.starts_with(opening)) {
    turn.text.erase(0, opening.size());
  } else if (!has_thought && (is_open || !reasoning.empty())) {
    turn.text = fmt::format("{}{}{}{}{}", is_open ? "" : opening, reasoning,
                            reasoning.empty() ? "" : "\n", gemmas_thought.end, turn.text);
  } else {
    return;
  }
  turn.spans = {range_of(0, turn.text.size())};
}

// A text takes the place of the one before it if it goes on from there.
void append_turn(std::vector<LearnedText>& texts, std::string prompt, const LearnedText& turn) {
  if (texts.empty() || !prompt.starts_with(texts.back().text)) texts.emplace_back();
  for (const Range& span : turn.spans) {
    texts.back().spans.push_back({span.begin + std::ssize(prompt), span.end + std::ssize(prompt)});
  }
  texts.back().text = std::move(prompt) + turn.text;
}

class ReplyFinder {
 public:
  ReplyFinder(const ChatTemplate& chat_template, const Tokenizer& tokenizer, const Json& messages,
              const Json* tools, const std::string& whole)
      : template_(chat_template),
        tokenizer_(tokenizer),
        messages_(messages),
        tools_(tools),
        whole_(whole),
        marker_(whole + messages.dump()) {}

  std::vector<LearnedText> lay_out(size_t limit, std::string_view missing_end) {
    // A first message answers nothing, and templates cannot render the empty prompt before it.
    const auto first_reply = std::find_if(messages_.begin() + 1, messages_.end(), is_reply);
    if (first_reply == messages_.end()) return {{whole_, {}}};
    closing_ = find_closing(first_reply - messages_.begin());
    // Blocks do not say which message they belong to.
    if (template_.mentions("endgeneration") && std::ranges::none_of(messages_, is_left_out)) {
      blocks_ = generation_blocks(messages_, whole_);
    }

    std::vector<LearnedText> texts;
    size_t unchecked = 0;
    for (size_t index = 1; index < messages_.size(); ++index) {
      if (!is_reply(messages_[index]) || is_left_out(messages_[index])) continue;
      std::string prompt = render(first_messages(messages_, index), true).text;
      if (prompt.size() >= limit) {
        append_turn(texts, std::move(prompt), {});
        break;
      }
      std::optional<LearnedText> turn = find_turn(index, prompt);
      if (!turn && blocks_.empty()) refuse(index);
      if (!turn) return {{whole_, blocks_}};
      complete_turn(index, std::exchange(unchecked, index), prompt, *turn);
      if (!missing_end.empty()) close_turn(missing_end, *turn);
      append_turn(texts, std::move(prompt), *turn);
    }
    if (texts.empty()) return {{whole_, {}}};
    if (whole_.starts_with(texts.back().text)) {
      texts.back().text = whole_;
      if (texts.size() == 1 && !blocks_.empty()) texts.back().spans = blocks_;
    }
    return texts;
  }

 private:
  MarkedText render(const Json& messages, bool add_generation_prompt) const {
    return marker_.take_marks(template_.render(
        messages, RenderOptions{.add_generation_prompt = add_generation_prompt, .tools = tools_}));
  }

  // The conversation with just a mark, its last, in the place of the reply after `before`.
  MarkedText render_stand_in(Json before, bool is_last) const {
    const size_t index = before.size();
    before.push_back({{"role", "assistant"}, {"content", marker_.mark(stand_in)}});
    if (!is_last) before.push_back({{"role", "user"}, {"content", "?"}});
    MarkedText probe = render(before, false);
    if (probe.marks.empty() || probe.marks.back().label != stand_in) refuse(index);
    return probe;
  }

  Closing find_closing(size_t reply) const {
    const MarkedText probe = render_stand_in(first_messages(messages_, reply), /*is_last=*/true);
    const std::string text = probe.text.substr(probe.marks.back().offset);
    const auto tokens = tokenizer_.locate(text, /*add_special_tokens=*/false, text.size() + 1);
    const auto special = std::ranges::find_if(
        tokens, [&](const LocatedToken& token) { return tokenizer_.is_hidden(token.id); });
    size_t size = trim_end(text).empty() ? text.size() : trim_end(text).size();
    if (special != tokens.end()) size = special->end;
    return {.end_of_turn = text.substr(0, size), .rest = text.substr(size)};
  }

  // A block that stops just short of the end of the turn is taken through it.
  std::vector<Range> generation_blocks(const Json& messages, std::string_view text) const {
    const MarkedText marked = marker_.take_marks(
        template_.render(messages, RenderOptions{.tools = tools_,
                                                 .generation_begin = marker_.mark(generation_begin),
                                                 .generation_end = marker_.mark(generation_end)}));
    std::vector<Range> spans;
    if (marked.text != text) return spans;
    size_t begin = 0;
    for (const auto& [label, offset] : marked.marks) {
      if (label == generation_begin) begin = offset;
      if (label != generation_end) continue;
      const std::string_view ending = trim(closing_.end_of_turn);
      const std::string_view after = trim_start(text.substr(offset));
      const bool stops_short = !ending.empty() && after.starts_with(ending);
      spans.push_back(
          range_of(begin, stops_short ? text.size() - after.size() + ending.size() : offset));
    }
    return spans;
  }

  LearnedText whole_turn(std::string text) const {
    if (text.ends_with(closing_.rest)) text.resize(text.size() - closing_.rest.size());
    const Range all = range_of(0, text.size());
    return {std::move(text), {all}};
  }

  // Gemma 4's template runs replies and results together in one turn, and rewrites the seams. What
  // it writes of a reply does not depend on the earlier ones, so here that has a turn to itself.
  std::optional<LearnedText> find_gemmas_turn(size_t index) const {
    const Json question = {{"role", "user"}, {"content", "?"}};
    const std::string text = render(Json::array({question, messages_[index]}), false).text;
    const size_t opening = text.find(gemma_reply_begin);
    if (opening == std::string::npos) return std::nullopt;
    return whole_turn(text.substr(opening + gemma_reply_begin.size()));
  }

  std::optional<LearnedText> find_turn(size_t index, std::string_view prompt) const {
    if (blocks_.empty() && writes_gemma4(template_)) return find_gemmas_turn(index);
    const Json messages = first_messages(messages_, index + 1);
    const std::string text = index + 1 == messages_.size() ? whole_ : render(messages, false).text;
    const std::optional<size_t> begin =
        text.starts_with(prompt) ? prompt.size() : find_moved_begin(messages, text);
    if (!begin) return std::nullopt;
    LearnedText turn = whole_turn(text.substr(*begin));
    if (blocks_.empty()) return turn;
    turn.spans.clear();
    const auto within = [&](int64_t offset) {
      return std::clamp<int64_t>(offset - static_cast<int64_t>(*begin), 0, std::ssize(turn.text));
    };
    for (const Range& block : generation_blocks(messages, text)) {
      const Range span{within(block.begin), within(block.end)};
      if (!span.empty()) turn.spans.push_back(span);
    }
    return turn;
  }

  // Of the last of `messages` in `text`, their rendering.
  std::optional<size_t> find_moved_begin(const Json& messages, const std::string& text) const {
    Json before = mark_contents(messages);
    MarkedText whole = render(before, false);
    // A template that looks at how contents end may be misled by marks, and then gets none.
    if (whole.text != text) {
      before = messages;
      whole = {.text = text};
    }
    before.erase(before.size() - 1);
    MarkedText prompt = render(before, true);
    const Reach reach = reach_of(prompt, whole);
    if (reach.is_complete) return reach.offset;

    // A generation prompt may go on where the reply does not, as by opening a think block. What
    // comes before the generation prompt must still be there.
    prompt.text.resize(common_start(prompt.text, render(before, false).text));
    if (!reach_of(prompt, whole).is_complete) return std::nullopt;
    // The reply's first characters may match by chance, which those of a stand-in cannot.
    MarkedText probe = render_stand_in(before, /*is_last=*/false);
    probe.text.resize(probe.marks.back().offset);
    probe.marks.pop_back();
    return std::min(reach.offset, reach_of(probe, whole).offset);
  }

  Json mark_contents(Json messages) const {
    for (size_t index = 0; index + 1 < messages.size(); ++index) {
      auto& content = messages[index]["content"].get_ref<std::string&>();
      // Templates ask whether a reply has any content beside its tool calls.
      const bool is_bare = is_reply(messages[index]) && trim(content).empty();
      if (messages[index].at("role") == "system" || is_bare) continue;
      content.insert(trim_end(content).size(), marker_.mark(static_cast<int64_t>(index)));
    }
    return messages;
  }

  // Sees to it that nothing is lost of the reply, or of the messages from `unchecked` on.
  void complete_turn(size_t index, size_t unchecked, std::string_view prompt,
                     LearnedText& turn) const {
    const TemplateCheck check(template_, messages_, tools_, index);
    check.require_context(unchecked, prompt);
    check.require_content_and_calls(turn.text);
    if (unchecked == 0) check.require_tools(prompt);
    if (writes_gemma4(template_)) {
      const bool is_shown = check.shows_reasoning(turn.text);
      return write_gemmas_thought(is_shown ? "" : reasoning_of(messages_[index]), prompt, turn);
    }
    const bool thinks = template_.mentions(think_begin) || template_.mentions(think_end);
    if (!check.shows_reasoning(turn.text)) {
      if (!thinks || !write_thought(reasoning_of(messages_[index]), prompt, turn)) {
        check.refuse_reasoning();
      }
    } else if (thinks && trim_end(prompt).ends_with(think_begin)) {
      // The reply's own opening tag is in the prompt already.
      if (const std::string_view text = trim_start(turn.text); text.starts_with(think_begin)) {
        turn.text = std::string(trim_start(text.substr(think_begin.size())));
        turn.spans = {range_of(0, turn.text.size())};
      }
      write_thought("", prompt, turn);
    }
  }

  void close_turn(std::string_view missing_end, LearnedText& turn) const {
    const std::string& own = closing_.end_of_turn;
    const bool is_learned = blocks_.empty() || !turn.spans.empty();
    if (!trim(own).empty() || !is_learned || trim_end(turn.text).ends_with(missing_end)) return;
    if (turn.text.ends_with(own)) turn.text.resize(turn.text.size() - own.size());
    const size_t end = turn.text.size();
    turn.text += missing_end;
    turn.spans.push_back(range_of(end, turn.text.size()));
  }

  [[noreturn]] static void refuse(size_t index) {
    throw InputError(
        "cannot tell where the chat template puts messages[{}]. Give --chat-template a copy with "
        "each reply between {{% generation %}} and {{% endgeneration %}}",
        index);
  }

  const ChatTemplate& template_;
  const Tokenizer& tokenizer_;
  const Json& messages_;
  const Json* tools_;
  const std::string& whole_;
  Marker marker_;
  Closing closing_;
  std::vector<Range> blocks_;
};

}  // namespace

std::vector<LearnedText> lay_out_replies(const ChatTemplate& chat_template,
                                         const Tokenizer& tokenizer, const Json& messages,
                                         const Json* tools, const std::string& whole, size_t limit,
                                         std::string_view missing_end) {
  return ReplyFinder(chat_template, tokenizer, messages, tools, whole).lay_out(limit, missing_end);
}

}  // namespace shardlm
