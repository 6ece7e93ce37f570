#include "infer/speculate/head_drafter.h"

#include <algorithm>

namespace shardlm {

DraftNetwork::Answer HeadDrafter::start(const StepRecord& step, std::span<const DraftQuery> queries,
                                        int64_t candidates) {
  step_.begin();
  for (size_t index = 0; index < step.runs.size(); ++index) {
    const SequenceId id = step.sequences[index];
    if (find(id) == nullptr) continue;
    const Run& run = step.runs[index];
    const auto next = std::span(find(id)->tokens).subspan(run.position + 1);
    // The states after a wrong draft have no next token.
    const auto tokens = next.first(std::min<size_t>(run.tokens, next.size()));
    if (tokens.empty() || !step_.add_run(*find(id), run.position, tokens, run.first_token))
      continue;
    if (std::ranges::count(queries, id, &DraftQuery::sequence) > 0) step_.predict_last(id);
  }
  ended_.clear();
  return step_.run(queries, candidates);
}

DraftNetwork::Answer HeadDrafter::extend(std::span<const DraftQuery> queries, int64_t candidates) {
  const std::map<SequenceId, int64_t> hidden_rows = step_.begin();
  for (const auto& [id, draft] : queries) {
    const int64_t length = std::ssize(decoder_.scheduler().sequence(id).tokens) + std::ssize(draft);
    if (step_.add_run(*find(id), length - 2, draft.last(1), hidden_rows.at(id)))
      step_.predict_last(id);
  }
  return step_.run(queries, candidates);
}

void HeadDrafter::forget(SequenceId sequence) {
  const Sequence& last = decoder_.scheduler().sequence(sequence);
  ended_[sequence] = {.tokens = last.tokens, .pages = last.pages};
}

const Sequence* HeadDrafter::find(SequenceId id) const {
  if (decoder_.scheduler().has(id)) return &decoder_.scheduler().sequence(id);
  const auto entry = ended_.find(id);
  return entry == ended_.end() ? nullptr : &entry->second;
}

}  // namespace shardlm
