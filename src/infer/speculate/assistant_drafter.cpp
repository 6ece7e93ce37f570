#include "infer/speculate/assistant_drafter.h"

#include <algorithm>

namespace shardlm {

DraftNetwork::Answer AssistantDrafter::start(const StepRecord& step,
                                             std::span<const DraftQuery> queries,
                                             int64_t candidates) {
  step_.begin();
  for (const DraftQuery& query : queries) {
    const auto own = std::ranges::find(step.sequences, query.sequence);
    if (own == step.sequences.end()) continue;
    const Run& run = step.runs[own - step.sequences.begin()];
    const std::vector<int32_t>& tokens = decoder_.scheduler().sequence(query.sequence).tokens;
    const int64_t in_run = std::ssize(tokens) - 2 - run.position;
    const auto row = std::ranges::find(step.predicting, run.first_token + in_run);
    if (!Range{0, run.tokens}.contains(in_run) || row == step.predicting.end()) continue;
    add_run(query.sequence, tokens.back(), row - step.predicting.begin());
  }
  return step_.run(queries, candidates);
}

DraftNetwork::Answer AssistantDrafter::extend(std::span<const DraftQuery> queries,
                                              int64_t candidates) {
  const std::map<SequenceId, int64_t> hidden_rows = step_.begin();
  for (const auto& [id, draft] : queries) {
    add_run(id, draft.back(), hidden_rows.at(id));
  }
  return step_.run(queries, candidates);
}

void AssistantDrafter::add_run(SequenceId id, int32_t token, int64_t hidden_row) {
  const Sequence& sequence = decoder_.scheduler().sequence(id);
  const int64_t last = std::ssize(sequence.tokens) - 1;
  const HeldWindow& held = sequence.window;
  const std::optional<Window> window = decoder_.cache_shape().window;
  if (window && (held.first > window->first_page(last) || held.end() * page_tokens < last)) return;
  if (!step_.add_run(sequence, last - 1, {&token, 1}, hidden_row)) return;
  if (window) step_.add_window(held);
  step_.predict_last(id);
}

}  // namespace shardlm
