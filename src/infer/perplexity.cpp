#include "infer/perplexity.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace shardlm {
namespace {

// Of the predictions that are ready, for a sequence that reads this window.
void add_losses(TpDecoder& decoder, std::span<const int32_t> window, TextScore& score) {
  std::vector<int32_t> targets;
  for (const Prediction& prediction : decoder.take_predictions()) {
    targets.push_back(window[prediction.position]);
  }
  if (targets.empty()) return;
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
  Scheduler& scheduler = decoder.scheduler();
  TextScore score;
  for (int64_t start = 0; start + 1 < std::ssize(ids); start += window) {
    const auto tokens = ids.subspan(start, std::min(window, std::ssize(ids) - start));
    const SequenceId id = scheduler.add(tokens.first(tokens.size() - 1), /*scores_prompt=*/true);
    for (const int64_t end = score.targets + std::ssize(tokens) - 1; score.targets < end;) {
      invariant(decoder.step(), "a window has a token to read");
      add_losses(decoder, tokens, score);
    }
    scheduler.remove(id);
    on_window(score);
  }
  return score;
}

}  // namespace shardlm
