#include "infer/speculate/head_drafter.h"

#include <algorithm>
#include <utility>

namespace shardlm {

DraftNetwork::Answer HeadDrafter::start(const StepRecord& step, std::span<const DraftQuery> queries,
                                        int64_t candidates) {
  plan_.clear();
  rows_.clear();
  for (size_t index = 0; index < step.runs.size(); ++index) {
    const SequenceId id = step.sequences[index];
    if (find(id) == nullptr) continue;
    const Run& run = step.runs[index];
    const auto next = std::span(find(id)->tokens).subspan(run.position + 1);
    // The states after a wrong draft have no next token.
    const auto tokens = next.first(std::min<size_t>(run.tokens, next.size()));
    if (tokens.empty() || !add_run(id, run.position, tokens, run.first_token)) continue;
    if (std::ranges::count(queries, id, &DraftQuery::sequence) > 0) predict_last(id);
  }
  ended_.clear();
  return run(queries, candidates);
}

DraftNetwork::Answer HeadDrafter::extend(std::span<const DraftQuery> queries, int64_t candidates) {
  plan_.clear();
  const std::map<SequenceId, int64_t> hidden_rows = std::exchange(rows_, {});
  for (const auto& [id, draft] : queries) {
    const int64_t length = std::ssize(decoder_.scheduler().sequence(id).tokens) + std::ssize(draft);
    if (add_run(id, length - 2, draft.last(1), hidden_rows.at(id))) predict_last(id);
  }
  return run(queries, candidates);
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

bool HeadDrafter::add_run(SequenceId id, int64_t position, std::span<const int32_t> tokens,
                          int64_t hidden_row) {
  const std::vector<int32_t>& pages = find(id)->pages;
  const int64_t needed = divide_up(position + std::ssize(tokens), page_tokens);
  if (needed > std::ssize(pages)) return false;
  plan_.runs.push_back({.first_token = static_cast<int32_t>(plan_.tokens.size()),
                        .tokens = static_cast<int32_t>(tokens.size()),
                        .position = static_cast<int32_t>(position),
                        .first_page = static_cast<int32_t>(plan_.pages.size())});
  plan_.pages.insert(plan_.pages.end(), pages.begin(), pages.begin() + needed);
  for (const int32_t token : tokens) {
    plan_.tokens.push_back(token);
    plan_.hidden_rows.push_back(static_cast<int32_t>(hidden_row++));
  }
  return true;
}

void HeadDrafter::predict_last(SequenceId id) {
  rows_[id] = std::ssize(plan_.predicting);
  plan_.predicting.push_back(static_cast<int32_t>(plan_.tokens.size() - 1));
}

DraftNetwork::Answer HeadDrafter::run(std::span<const DraftQuery> queries, int64_t candidates) {
  Answer answer{std::vector<Forecast>(queries.size()), std::ssize(plan_.tokens)};
  if (!plan_.empty()) decoder_.run_prediction_head(plan_);
  if (rows_.empty()) return answer;
  const LogitSummary& summary =
      decoder_.summarize_logits(std::min(candidates, decoder_.spec().vocabulary),
                                std::vector(rows_.size(), LogitSummary::nothing));
  for (size_t index = 0; index < queries.size(); ++index) {
    const auto row = rows_.find(queries[index].sequence);
    if (row != rows_.end()) answer.forecasts[index] = Forecast::from(summary, row->second);
  }
  return answer;
}

}  // namespace shardlm
