// Reads a reply in Harmony, from just after the "<|start|>assistant" that ends its prompt. The
// analysis channel is reasoning, a message to a tool is a call, and any other is content.
#include <algorithm>
#include <utility>

#include "formats/files/characters.h"
#include "text/reply/reply_reader.h"
#include "text/tools/call_reader.h"

namespace shardlm {
namespace {

// Room for the longest name of a tool, several times over.
constexpr size_t max_header_bytes = 1024;

// A model that knows no Harmony just starts with its text.
bool may_start_header(std::string_view text) {
  const auto agrees = [begun = trim_start(text)](std::string_view start) {
    return begun.starts_with(start) || start.starts_with(begun);
  };
  return agrees("to=") || std::ranges::any_of(harmony_markers, agrees);
}

// It may come before the channel or after it. One name may start with another.
const Tool* find_recipient(std::span<const Tool> tools, std::string_view header) {
  const size_t place = header.find(harmony_recipient);
  if (place == std::string_view::npos) return nullptr;
  const std::string_view rest = header.substr(place + harmony_recipient.size());
  const Tool* found = nullptr;
  for (const Tool& tool : tools) {
    const size_t size = tool.name.size();
    const bool is_named = rest.size() > size && rest.starts_with(tool.name) &&
                          (rest[size] == '<' || is_white_space(rest[size]));
    if (is_named && (found == nullptr || size > found->name.size())) found = &tool;
  }
  return found;
}

class HarmonyReader final : public ReplyReader {
 public:
  explicit HarmonyReader(ReplyForm form) : form_(std::move(form)) {
    for (const char byte : form_.lead_in())
      read(byte);
    pieces_.clear();
  }

  std::vector<ReplyPiece> push(std::string_view text) override {
    for (const char byte : text) {
      read(byte);
    }
    return std::exchange(pieces_, {});
  }

  std::vector<ReplyPiece> finish(ReplyEnd end) override {
    if (place_ == Place::body && !held_.starts_with(harmony_end)) show(held_);
    if (place_ == Place::arguments && !arguments_->started() && end == ReplyEnd::chosen) {
      arguments_->read('{', pieces_);
      arguments_->read('}', pieces_);
    }
    return std::exchange(pieces_, {});
  }

  size_t undecided_bytes() const override {
    const bool may_be_content = place_ == Place::body ? kind_ == Part::content : is_first_;
    return may_be_content ? held_.size() : 0;
  }

  // The model waits for each call's result, so a reply has no second one.
  bool done() const override { return place_ == Place::after_call; }

  ThoughtState thought_state() const override {
    if (place_ != Place::body || kind_ != Part::reasoning) return ThoughtState::outside;
    return held_.empty() ? ThoughtState::inside : ThoughtState::undecided;
  }

 private:
  enum class Place : uint8_t { header, body, arguments, after_call };
  using Part = ReplyPiece::Kind;

  void read(char byte) {
    switch (place_) {
      case Place::header:
        return read_header(byte);
      case Place::body:
        return read_body(byte);
      case Place::arguments:
        return read_arguments(byte);
      case Place::after_call:
        return;
    }
  }

  void read_header(char byte) {
    held_ += byte;
    if (held_.ends_with(harmony_message)) {
      const std::string header = std::exchange(held_, {});
      const size_t channel = header.find(harmony_channel);
      const bool is_thought =
          channel != std::string::npos &&
          trim_start(std::string_view(header).substr(channel + harmony_channel.size()))
              .starts_with("analysis");
      begin_body(is_thought ? Part::reasoning : Part::content);
      if (const Tool* tool = find_recipient(form_.tools, header)) {
        arguments_ = make_arguments_reader(*tool);
        place_ = Place::arguments;
      }
    } else if (held_.size() > max_header_bytes || (is_first_ && !may_start_header(held_))) {
      begin_body(Part::content);
      show(std::exchange(held_, {}));
    }
  }

  void begin_body(Part kind) {
    place_ = Place::body;
    kind_ = kind;
    is_first_ = false;
    follows_its_kind_ = kind == Part::content ? has_content_ : has_reasoning_;
  }

  void read_body(char byte) {
    held_ += byte;
    // Inside JSON content, a marker is part of a string.
    if (kind_ == Part::content && form_.content_schema) return show(std::exchange(held_, {}));
    if (held_ == harmony_boundary) {
      held_.clear();
      place_ = Place::header;
      return;
    }
    size_t text_bytes = 0;
    while (!harmony_boundary.starts_with(std::string_view(held_).substr(text_bytes))) {
      ++text_bytes;
    }
    show(std::string_view(held_).substr(0, text_bytes));
    held_.erase(0, text_bytes);
  }

  void read_arguments(char byte) {
    const std::optional<std::string> unread = arguments_->read(byte, pieces_);
    if (!unread) return;
    place_ = arguments_->started() ? Place::after_call : Place::body;
    for (const char later : *unread) {
      read(later);
    }
  }

  void show(std::string_view text) {
    if (text.empty()) return;
    if (std::exchange(follows_its_kind_, false)) add_piece(pieces_, kind_, "\n\n");
    (kind_ == Part::content ? has_content_ : has_reasoning_) = true;
    add_piece(pieces_, kind_, text);
  }

  const ReplyForm form_;
  std::vector<ReplyPiece> pieces_;
  Place place_ = Place::header;
  Part kind_ = Part::content;
  // The header so far, or what may be the start of a boundary.
  std::string held_;
  std::unique_ptr<CallReader> arguments_;
  bool is_first_ = true;
  bool has_content_ = false;
  bool has_reasoning_ = false;
  // A blank line is due between this message and an earlier one.
  bool follows_its_kind_ = false;
};

}  // namespace

std::unique_ptr<ReplyReader> make_harmony_reader(const ReplyForm& form) {
  return std::make_unique<HarmonyReader>(form);
}

}  // namespace shardlm
