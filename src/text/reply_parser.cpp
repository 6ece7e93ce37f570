#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/call_reader.h"

namespace shardlm {

using Kind = ReplyPiece::Kind;

void add_piece(std::vector<ReplyPiece>& pieces, Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (kind != Kind::call && !pieces.empty() && pieces.back().kind == kind) {
    pieces.back().text += text;
  } else {
    pieces.push_back({kind, std::string(text)});
  }
}

const Tool* find_tool(std::span<const Tool> tools, std::string_view name) {
  const auto found = std::ranges::find(tools, name, &Tool::name);
  return found == tools.end() ? nullptr : &*found;
}

// It takes one byte at a time, so it cannot know where the text was cut. White space next to a
// marker is layout, and is dropped with it.
class ReplyParser::State {
 public:
  explicit State(ReplyForm form) : form_(std::move(form)) {
    if (form_.reasoning == Reasoning::open) enter(Place::reasoning);
    if (form_.reasoning == Reasoning::none) place_ = Place::before_content;
  }

  std::vector<ReplyPiece> push(std::string_view text) {
    for (const char byte : text)
      read(byte);
    return std::exchange(pieces_, {});
  }

  std::vector<ReplyPiece> finish() {
    if (reader_ && reader_->started()) {
      reader_->cut_short(pieces_);
    } else if (place_ == Place::reasoning) {
      if (!marker_.empty()) add_piece(pieces_, Kind::reasoning, space_ + marker_);
    } else if (place_ != Place::after_call) {
      add_piece(pieces_, Kind::content, space_ + marker_ + call_text_);
    }
    return std::exchange(pieces_, {});
  }

  bool done() const { return has_ended_call_ && !form_.parallel_calls; }

 private:
  enum class Place : uint8_t { start, reasoning, before_content, content, after_call };
  enum class Effect : uint8_t { begin_reasoning, end_reasoning, begin_call, none };
  struct Marker {
    std::string_view text;
    Effect effect;
  };

  // Those that count at this place.
  std::vector<Marker> markers() const {
    if (place_ == Place::reasoning) return {{think_end, Effect::end_reasoning}};
    std::vector<Marker> found;
    if (place_ == Place::start) found.push_back({think_begin, Effect::begin_reasoning});
    // Inside JSON content, a marker is part of a string.
    if (form_.tools.empty() || (place_ == Place::content && form_.content_schema)) return found;

    const bool after_call = place_ == Place::after_call;
    if (form_.call_syntax == CallSyntax::bare_json) {
      if (place_ != Place::content) found.push_back({"{", Effect::begin_call});
    } else if (form_.call_syntax == CallSyntax::json_list) {
      found.push_back({call_list_begin, Effect::begin_call});
      if (after_call) found.insert(found.end(), {{",", Effect::begin_call}, {"]", Effect::none}});
    } else {
      found.push_back({call_begin, Effect::begin_call});
      if (after_call) found.insert(found.end(), {{call_end, Effect::none}, {"}", Effect::none}});
    }
    return found;
  }

  void read(char byte) {
    if (done()) return;
    if (reader_) {
      read_call(byte);
    } else {
      read_text(byte);
    }
  }

  void read_text(char byte) {
    if (skips_line_ends_ && byte == '\n') return;
    skips_line_ends_ = false;
    const std::vector<Marker> candidates = markers();
    if (marker_.empty() && is_space(byte) && !candidates.empty()) {
      space_ += byte;
      return;
    }
    marker_ += byte;
    for (const Marker& marker : candidates) {
      if (!marker.text.starts_with(marker_)) continue;
      if (marker.text == marker_) apply(marker.effect);
      return;
    }
    // The first byte starts no marker, but a later one may.
    const std::string text = std::exchange(marker_, {});
    show(std::exchange(space_, {}) + text.front());
    for (const char later : text.substr(1))
      read(later);
  }

  void show(std::string_view text) {
    if (place_ != Place::reasoning) place_ = Place::content;
    add_piece(pieces_, place_ == Place::reasoning ? Kind::reasoning : Kind::content, text);
  }

  void enter(Place place) {
    place_ = place;
    skips_line_ends_ = true;
  }

  void apply(Effect effect) {
    if (effect == Effect::begin_call) {
      begin_call();
      return;
    }
    space_.clear();
    marker_.clear();
    if (effect == Effect::begin_reasoning) enter(Place::reasoning);
    if (effect == Effect::end_reasoning) enter(Place::before_content);
  }

  void begin_call() {
    place_ = Place::content;
    reader_ = make_json_call_reader(form_.tools, form_.call_syntax);
    // That marker is the call's own first byte.
    if (form_.call_syntax == CallSyntax::bare_json) read_call(std::exchange(marker_, {}).front());
  }

  // Models mix up the two forms that stand in tags, so the first byte decides.
  bool starts_xml(char byte) const {
    const bool tagged =
        form_.call_syntax == CallSyntax::tagged_json || form_.call_syntax == CallSyntax::tagged_xml;
    return tagged && byte == '<' && std::ranges::all_of(call_text_, is_space);
  }

  void read_call(char byte) {
    if (starts_xml(byte)) reader_ = make_xml_call_reader(form_.tools);
    if (!reader_->started()) call_text_ += byte;
    const std::optional<std::string> unread = reader_->read(byte, pieces_);
    if (!unread) return;

    if (std::exchange(reader_, nullptr)->started()) {
      has_ended_call_ = true;
      enter(Place::after_call);
    } else {
      show(space_ + marker_ + call_text_.substr(0, call_text_.size() - unread->size()));
    }
    space_.clear();
    marker_.clear();
    call_text_.clear();
    for (const char later : *unread)
      read(later);
  }

  const ReplyForm form_;
  std::vector<ReplyPiece> pieces_;
  Place place_ = Place::start;
  bool skips_line_ends_ = false;
  // Held back in this order, until it is clear whether they are text.
  std::string space_;
  std::string marker_;
  std::string call_text_;
  std::unique_ptr<CallReader> reader_;
  bool has_ended_call_ = false;
};

ReplyParser::ReplyParser(const ReplyForm& form) : state_(std::make_unique<State>(form)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyPiece> ReplyParser::push(std::string_view text) {
  return state_->push(text);
}

std::vector<ReplyPiece> ReplyParser::finish() {
  return state_->finish();
}

bool ReplyParser::done() const {
  return state_->done();
}

}  // namespace shardlm
