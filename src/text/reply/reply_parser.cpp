#include "text/reply/reply_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/files/characters.h"
#include "formats/json/json_file.h"
#include "text/reply/reply_reader.h"
#include "text/tools/call_reader.h"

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

std::string escaped_for_json(std::string_view text) {
  std::string result;
  for (const char byte : text) {
    if (byte == '"' || byte == '\\' || static_cast<unsigned char>(byte) < ' ') {
      const std::string quoted = Json(std::string(1, byte)).dump();
      result.append(quoted, 1, quoted.size() - 2);
    } else {
      result += byte;
    }
  }
  return result;
}

const Tool* find_tool(std::span<const Tool> tools, std::string_view name) {
  const auto found = std::ranges::find(tools, name, &Tool::name);
  return found == tools.end() ? nullptr : &*found;
}

namespace {

// For a reply whose thought and calls stand between tags. It takes one byte at a time, so it cannot
// know where the text was cut. White space next to a marker is layout, and is dropped with it.
class TagReader final : public ReplyReader {
 public:
  explicit TagReader(ReplyForm form) : form_(std::move(form)) {
    if (form_.reasoning == Reasoning::open) enter(Place::reasoning);
    if (form_.reasoning == Reasoning::none) place_ = Place::before_content;
    if (form_.prefill) pass_prefill();
  }

  std::vector<ReplyPiece> push(std::string_view text) override {
    for (const char byte : text)
      read(byte);
    return std::exchange(pieces_, {});
  }

  std::vector<ReplyPiece> finish(ReplyEnd end) override {
    if (draft_) {
      end_with_draft(end);
    } else if (reader_ && reader_->started()) {
      reader_->cut_short(pieces_);
    } else if (place_ == Place::reasoning) {
      if (!marker_.empty()) show(space_ + marker_);
    } else if (place_ != Place::after_call) {
      show(space_ + marker_ + call_text_);
    }
    return std::exchange(pieces_, {});
  }

  bool done() const override { return has_ended_call_ && !form_.parallel_calls; }

  size_t undecided_bytes() const override {
    if (place_ == Place::reasoning || (reader_ && reader_->started())) return 0;
    return held_bytes() - prefilled_bytes_;
  }

  ThoughtState thought_state() const override {
    if (place_ != Place::reasoning) return ThoughtState::outside;
    return marker_.empty() ? ThoughtState::inside : ThoughtState::undecided;
  }

 private:
  enum class Place : uint8_t { start, reasoning, before_content, content, after_call };
  enum class Effect : uint8_t {
    begin_reasoning,
    end_reasoning,
    begin_call,
    end_calls,
    begin_response,
    end_response,
    none
  };
  struct Marker {
    std::string_view text;
    Effect effect;
  };

  size_t held_bytes() const { return space_.size() + marker_.size() + call_text_.size(); }

  void pass_prefill() {
    skips_line_ends_ = false;
    for (const char byte : form_.lead_in())
      read(byte);
    std::erase_if(pieces_, [](const ReplyPiece& piece) {
      return piece.kind == Kind::reasoning || piece.kind == Kind::content;
    });
    prefilled_bytes_ = held_bytes();
  }

  // Those that count at this place.
  std::vector<Marker> markers() const {
    std::vector<Marker> found;
    // Inside JSON content, a marker is part of a string.
    if (place_ == Place::content && form_.content_schema) return found;
    const ThoughtMarkers& thought = form_.thought;
    if (place_ == Place::reasoning) {
      found.push_back({thought.end, Effect::end_reasoning});
    } else if (thought.count_anywhere) {
      found = {{thought.begin, Effect::begin_reasoning}, {thought.end, Effect::none}};
    } else if (place_ == Place::start) {
      found.push_back({thought.begin, Effect::begin_reasoning});
    }
    if (is_in_response_) {
      found.push_back({response_end, Effect::end_response});
    } else if (form_.wraps_content && (place_ == Place::start || place_ == Place::before_content)) {
      found.push_back({response_begin, Effect::begin_response});
    }
    if (!form_.tools.empty()) add_call_markers(found);
    return found;
  }

  void add_call_markers(std::vector<Marker>& found) const {
    const bool after_call = place_ == Place::after_call;
    if (form_.call_syntax == CallSyntax::bare_json) {
      if (place_ != Place::content && place_ != Place::reasoning) {
        found.push_back({"{", Effect::begin_call});
      }
    } else if (form_.call_syntax == CallSyntax::python) {
      found.push_back({python_calls_begin, Effect::begin_call});
      if (after_call) found.push_back({python_calls_end, Effect::end_calls});
    } else if (form_.call_syntax == CallSyntax::gemma) {
      found.push_back({gemma_call_begin, Effect::begin_call});
      if (after_call) found.push_back({gemma_call_end, Effect::none});
    } else if (is_listed(form_.call_syntax)) {
      found.push_back({call_marker(form_.call_syntax), Effect::begin_call});
      if (after_call) found.insert(found.end(), {{",", Effect::begin_call}, {"]", Effect::none}});
      if (after_call) found.push_back({marked_list_end, Effect::none});
    } else {
      found.push_back({call_begin, Effect::begin_call});
      if (after_call) found.insert(found.end(), {{call_end, Effect::none}, {"}", Effect::none}});
    }
  }

  void read(char byte) {
    if (done()) return;
    if (draft_) {
      read_draft(byte);
    } else if (reader_) {
      read_call(byte);
    } else {
      read_text(byte);
    }
  }

  void read_text(char byte) {
    if (skips_line_ends_ && byte == '\n') return;
    skips_line_ends_ = false;
    const std::vector<Marker> candidates = markers();
    if (marker_.empty() && is_white_space(byte) && !candidates.empty()) {
      space_ += byte;
      return;
    }
    if (place_ == Place::after_call && takes_unmarked_call_ && marker_.empty() && byte != '<') {
      begin_call();
      read_call(byte);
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
    const size_t known = std::min(prefilled_bytes_, text.size());
    prefilled_bytes_ -= known;
    text.remove_prefix(known);
    add_piece(pieces_, place_ == Place::reasoning ? Kind::reasoning : Kind::content, text);
  }

  void enter(Place place) {
    place_ = place;
    skips_line_ends_ = true;
  }

  void apply(Effect effect) {
    if (effect == Effect::begin_call) {
      if (place_ == Place::reasoning) {
        begin_draft();
      } else {
        begin_call();
      }
      return;
    }
    space_.clear();
    marker_.clear();
    prefilled_bytes_ = 0;
    if (effect == Effect::end_calls) takes_unmarked_call_ = false;
    if (effect == Effect::begin_reasoning) enter(Place::reasoning);
    if (effect == Effect::end_reasoning) enter(Place::before_content);
    if (effect == Effect::begin_response) enter(Place::before_content);
    if (effect == Effect::begin_response || effect == Effect::end_response) {
      is_in_response_ = effect == Effect::begin_response;
    }
  }

  void begin_call() {
    place_ = Place::content;
    takes_unmarked_call_ = form_.call_syntax == CallSyntax::python;
    if (form_.call_syntax == CallSyntax::python) {
      reader_ = make_python_call_reader(form_.tools);
    } else if (form_.call_syntax == CallSyntax::gemma) {
      reader_ = make_gemma_call_reader(form_.tools);
    } else {
      reader_ = make_json_call_reader(form_.tools, form_.call_syntax);
    }
    // That marker is the call's own first byte.
    if (form_.call_syntax == CallSyntax::bare_json) read_call(std::exchange(marker_, {}).front());
  }

  // The first byte tells the forms of a family apart.
  void choose_reader(char byte) {
    if (is_white_space(byte) || !std::ranges::all_of(call_text_, is_white_space)) return;
    if (is_tagged(form_.call_syntax) && byte == '<') reader_ = make_xml_call_reader(form_.tools);
    if (is_listed(form_.call_syntax) && byte != '[' && byte != '{') {
      reader_ = make_named_call_reader(form_.tools);
    }
  }

  void read_call(char byte) {
    choose_reader(byte);
    if (!reader_->started()) call_text_ += byte;
    const std::optional<std::string> unread = reader_->read(byte, pieces_);
    if (!unread) return;

    if (std::exchange(reader_, nullptr)->started()) {
      has_ended_call_ = true;
      prefilled_bytes_ = 0;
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

  // A thought may quote a call, or the model may have left out its </think>. Only what follows can
  // tell, so another parser reads on as if the thought had ended.
  void begin_draft() {
    draft_ = std::make_unique<TagReader>(
        ReplyForm{.tools = form_.tools, .call_syntax = form_.call_syntax});
    for (const char byte : marker_)
      draft_->read(byte);
  }

  void read_draft(char byte) {
    call_text_ += byte;
    draft_->read(byte);
    if (!call_text_.ends_with(form_.thought.end) && !ends_with_content(draft_->pieces_)) return;
    draft_.reset();
    // Its end may be the start of a marker, or the layout before one.
    const std::string text = std::exchange(call_text_, {});
    size_t shown = std::min(text.find_last_of("<["), text.size());
    while (shown > 0 && is_white_space(text[shown - 1]))
      --shown;
    show(std::exchange(space_, {}) + std::exchange(marker_, {}) + text.substr(0, shown));
    for (const char later : text.substr(shown))
      read(later);
  }

  void end_with_draft(ReplyEnd end) {
    const bool is_whole = !draft_->reader_ || draft_->reader_->has_arguments();
    const std::vector<ReplyPiece> calls = draft_->finish(end);
    if (end == ReplyEnd::cut_off || !is_whole || ends_with_content(calls)) {
      show(space_ + marker_ + call_text_);
      return;
    }
    for (const ReplyPiece& piece : calls) {
      if (piece.kind == Kind::call && std::exchange(has_ended_call_, true) && done()) return;
      pieces_.push_back(piece);
    }
  }

  static bool ends_with_content(const std::vector<ReplyPiece>& pieces) {
    return !pieces.empty() && pieces.back().kind == Kind::content;
  }

  const ReplyForm form_;
  std::vector<ReplyPiece> pieces_;
  Place place_ = Place::start;
  bool skips_line_ends_ = false;
  // Held back in this order, until it is clear whether they are text.
  std::string space_;
  std::string marker_;
  std::string call_text_;
  // So many of their first bytes are the prompt's, and are not shown again.
  size_t prefilled_bytes_ = 0;
  std::unique_ptr<CallReader> reader_;
  std::unique_ptr<TagReader> draft_;
  bool has_ended_call_ = false;
  bool is_in_response_ = false;
  // Calls in Python's form share one pair of markers.
  bool takes_unmarked_call_ = false;
};

}  // namespace

ReplyParser::ReplyParser(const ReplyForm& form)
    : reader_(form.is_harmony() ? make_harmony_reader(form) : std::make_unique<TagReader>(form)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyPiece> ReplyParser::push(std::string_view text) {
  return reader_->push(text);
}

std::vector<ReplyPiece> ReplyParser::finish(ReplyEnd end) {
  return reader_->finish(end);
}

size_t ReplyParser::undecided_bytes() const {
  return reader_->undecided_bytes();
}

bool ReplyParser::done() const {
  return reader_->done();
}

ThoughtState ReplyParser::thought_state() const {
  return reader_->thought_state();
}

}  // namespace shardlm
