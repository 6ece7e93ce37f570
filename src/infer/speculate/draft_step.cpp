#include "infer/speculate/draft_step.h"

#include <algorithm>
#include <utility>

namespace shardlm {

std::map<SequenceId, int64_t> DraftStep::begin() {
  plan_.clear();
  return std::exchange(rows_, {});
}

bool DraftStep::add_run(const Sequence& sequence, int64_t position, std::span<const int32_t> tokens,
                        int64_t hidden_row) {
  const std::vector<int32_t>& pages = sequence.pages;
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

void DraftStep::add_window(const HeldWindow& held) {
  plan_.window_origins.push_back(static_cast<int32_t>(std::ssize(plan_.window_pages) - held.first));
  plan_.window_pages.insert(plan_.window_pages.end(), held.pages.begin(), held.pages.end());
}

void DraftStep::predict_last(SequenceId id) {
  rows_[id] = std::ssize(plan_.predicting);
  plan_.predicting.push_back(static_cast<int32_t>(plan_.tokens.size() - 1));
}

DraftNetwork::Answer DraftStep::run(std::span<const DraftQuery> queries, int64_t candidates) {
  DraftNetwork::Answer answer{std::vector<Forecast>(queries.size()), std::ssize(plan_.tokens)};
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
