#include "text/reply_text.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace shardlm {

ReplyText::ReplyText(Tokenizer tokenizer, std::span<const int32_t> prompt_ids,
                     std::vector<std::string> stop_strings)
    : tokenizer_(std::move(tokenizer)),
      stops_(std::move(stop_strings)),
      starts_text_(
          std::ranges::all_of(prompt_ids, [&](int32_t id) { return tokenizer_.is_hidden(id); })) {}

std::string ReplyText::push(int32_t id) {
  if (tokenizer_.is_hidden(id)) return {};
  unfinished_ += tokenizer_.token_bytes(id, std::exchange(starts_text_, false));
  return stops_.push(take_whole_characters(unfinished_));
}

std::string ReplyText::finish() {
  const std::string text = unfinished_.empty() ? "" : stops_.push(replacement_character);
  unfinished_.clear();
  return text + stops_.finish();
}

}  // namespace shardlm
