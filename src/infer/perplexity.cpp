#include "infer/perplexity.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace shardlm {
namespace {

void add_losses(TpDecoder& decoder, std::span<const int32_t> targets, TextScore& score) {
  const LogitSummary& summary = decoder.summarize_logits(1, targets);
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    score.loss_sum += double{summary.log_sum(row)} - summary.picked(row);
  }
  score.targets += std::ssize(targets);
  if (!std::isfinite(score.loss_sum)) {
    throw InputError("the model's logits are not finite; its weights may be damaged");
  }
}

}  // namespace

TextScore score_text(TpDecoder& decoder, std::span<const int32_t> ids, int64_t window,
                     const std::function<void(const TextScore&)>& on_window) {
  const int64_t chunk = decoder.limits().tokens;
  TextScore score;
  for (int64_t start = 0; start + 1 < std::ssize(ids); start += window) {
    const int64_t inputs = std::min(window, std::ssize(ids) - start) - 1;
    for (int64_t position = 0; position < inputs; position += chunk) {
      const int64_t count = std::min(chunk, inputs - position);
      const std::span<const int32_t> tokens = ids.subspan(start + position, count + 1);
      decoder.read_alone(tokens.first(count), position);
      add_losses(decoder, tokens.subspan(1), score);
    }
    on_window(score);
  }
  return score;
}

}  // namespace shardlm
