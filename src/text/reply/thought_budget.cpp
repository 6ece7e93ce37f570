#include "text/reply/thought_budget.h"

#include <utility>
#include <vector>

#include "text/reply/reply_text.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

std::string to_next_message(std::string_view header) {
  return std::string(harmony_boundary).append("assistant").append(header);
}

// Laid out as the model's template would.
std::string closing_text(const ReplyForm& form) {
  // With tools, the next header is the model's choice between a call and an answer.
  if (form.is_harmony()) return to_next_message(form.tools.empty() ? harmony_answer_header : "");
  return std::string(form.thought.end == mistrals_thought.end ? "" : "\n").append(form.thought.end);
}

}  // namespace

ThoughtBudget::ThoughtBudget(Tokenizer tokenizer, const ReplyForm& form)
    : tokenizer_(std::move(tokenizer)),
      parser_(form),
      is_harmony_(form.is_harmony()),
      tokens_left_(form.thought_budget.value()),
      closing_text_(closing_text(form)) {
  close_if_due();
}

std::optional<int32_t> ThoughtBudget::next() const {
  return closing_ids_.empty() ? std::nullopt : std::optional(closing_ids_.front());
}

void ThoughtBudget::accept(int32_t id) {
  if (parser_.thought_state() != ThoughtState::outside) --tokens_left_;
  unfinished_ += tokenizer_.is_hidden(id) ? hidden_marker(tokenizer_, id, is_harmony_)
                                          : tokenizer_.token_bytes(id, /*starts_text=*/false);
  parser_.push(take_whole_characters(unfinished_));
  if (next() == id) {
    closing_ids_.pop_front();
  } else {
    closing_ids_.clear();
  }
  if (closing_ids_.empty()) close_if_due();
}

void ThoughtBudget::close_if_due() {
  const bool can_close = parser_.thought_state() == ThoughtState::inside && unfinished_.empty();
  if (tokens_left_ > 0 || !can_close) return;
  const std::vector<int32_t> ids = tokenizer_.encode(closing_text_, /*add_special_tokens=*/false);
  closing_ids_.assign(ids.begin(), ids.end());
  // A model that uses its choice to think again does not get another.
  if (is_harmony_) closing_text_ = to_next_message(harmony_answer_header);
}

}  // namespace shardlm
