#include "text/reply/reply_text.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/reply/reply_form.h"
#include "text/utf8.h"

namespace shardlm {

std::string hidden_marker(const Tokenizer& tokenizer, int32_t id, bool is_harmony) {
  std::string text = tokenizer.decode_with_special_tokens(std::array{id});
  if (is_harmony && std::ranges::count(harmony_markers, text) > 0) return text;
  return std::ranges::find(reply_markers, text) == reply_markers.end() ? "" : text;
}

Reasoning reasoning_after(const Tokenizer& tokenizer, std::span<const int32_t> prompt_ids,
                          ThoughtMarkers markers) {
  // Enough for a marker and its layout, a byte to a token.
  const auto last = prompt_ids.last(std::min<size_t>(prompt_ids.size(), 24));
  return reasoning_after(tokenizer.decode_with_special_tokens(last), markers);
}

ReplyForm presumed_form(const Tokenizer& tokenizer, std::span<const int32_t> prompt_ids,
                        std::span<const std::string> stop_strings) {
  const auto ends_thought = [](const std::string& stop) {
    return stop.find(think_end) != std::string::npos;
  };
  if (stop_strings.empty() || std::ranges::any_of(stop_strings, ends_thought)) return {};
  return {.reasoning = reasoning_after(tokenizer, prompt_ids)};
}

ReplyText::ReplyText(Tokenizer tokenizer, std::span<const int32_t> prompt_ids,
                     std::vector<std::string> stop_strings, Markers markers, const ReplyForm& form)
    : tokenizer_(std::move(tokenizer)),
      stops_(std::move(stop_strings)),
      markers_(markers),
      is_harmony_(form.is_harmony()),
      starts_text_(
          std::ranges::all_of(prompt_ids, [&](int32_t id) { return tokenizer_.is_hidden(id); })) {
  const bool has_parts = form.reasoning != Reasoning::none || !form.tools.empty();
  if (has_parts && (stops_.has_strings() || !form.parallel_calls)) parser_.emplace(form);
}

std::string ReplyText::push(int32_t id) {
  if (!tokenizer_.is_hidden(id)) {
    unfinished_ += tokenizer_.token_bytes(id, std::exchange(starts_text_, false));
  } else if (markers_ == Markers::shown) {
    unfinished_ += hidden_marker(tokenizer_, id, is_harmony_);
  } else if (parser_) {
    pass_hidden(hidden_marker(tokenizer_, id, is_harmony_));
  }
  return filter(take_whole_characters(unfinished_));
}

std::string ReplyText::finish() {
  std::string text = filter(unfinished_.empty() ? "" : replacement_character);
  unfinished_.clear();
  if (!parser_) return text + stops_.finish();
  if (stops_.stopped()) return text;
  search(parser_->finish());
  if (!stops_.stopped()) unsure_bytes_ = 0;
  return text + release(0);
}

std::string ReplyText::filter(std::string_view text) {
  if (!parser_) return stops_.push(text);
  // A byte at a time, so that the content's last byte is the last one that has been decided.
  for (size_t index = 0; index < text.size() && !stops_.stopped(); ++index) {
    unreleased_ += text[index];
    search(parser_->push(text.substr(index, 1)));
  }
  return release(stops_.has_strings() ? parser_->undecided_bytes() : 0);
}

// The parser has to see it, but it is no part of the text, nor so of a stop string.
void ReplyText::pass_hidden(std::string_view marker) {
  std::vector<ReplyPiece> pieces = parser_->push(marker);
  if (!pieces.empty() && pieces.back().text.ends_with(marker)) {
    pieces.back().text.resize(pieces.back().text.size() - marker.size());
  }
  search(pieces);
}

void ReplyText::search(const std::vector<ReplyPiece>& pieces) {
  for (const auto& [kind, text] : pieces) {
    if (kind == ReplyPiece::Kind::content) {
      unsure_bytes_ += text.size();
      unsure_bytes_ -= stops_.push(text).size();
    } else if (kind == ReplyPiece::Kind::call && !stops_.stopped()) {
      unsure_bytes_ -= stops_.finish().size();
    }
  }
}

std::string ReplyText::release(size_t undecided_bytes) {
  const size_t held = std::min(unsure_bytes_ + undecided_bytes, unreleased_.size());
  std::string text = unreleased_.substr(0, unreleased_.size() - held);
  unreleased_.erase(0, text.size());
  return text;
}

}  // namespace shardlm
