#include "text/reply_text.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/reply_form.h"
#include "text/utf8.h"

namespace shardlm {

std::string hidden_marker(const Tokenizer& tokenizer, int32_t id) {
  const std::string text = tokenizer.decode_with_special_tokens(std::array{id});
  return std::ranges::find(reply_markers, text) == reply_markers.end() ? "" : text;
}

ReplyText::ReplyText(Tokenizer tokenizer, std::span<const int32_t> prompt_ids,
                     std::vector<std::string> stop_strings, Markers markers)
    : tokenizer_(std::move(tokenizer)),
      stops_(std::move(stop_strings)),
      markers_(markers),
      starts_text_(
          std::ranges::all_of(prompt_ids, [&](int32_t id) { return tokenizer_.is_hidden(id); })) {}

std::string ReplyText::push(int32_t id) {
  if (!tokenizer_.is_hidden(id)) {
    unfinished_ += tokenizer_.token_bytes(id, std::exchange(starts_text_, false));
  } else if (markers_ == Markers::shown) {
    unfinished_ += hidden_marker(tokenizer_, id);
  }
  return stops_.push(take_whole_characters(unfinished_));
}

std::string ReplyText::finish() {
  const std::string text = unfinished_.empty() ? "" : stops_.push(replacement_character);
  unfinished_.clear();
  return text + stops_.finish();
}

}  // namespace shardlm
