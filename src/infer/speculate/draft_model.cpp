#include "infer/speculate/draft_model.h"

#include <algorithm>
#include <utility>

namespace shardlm {
namespace {

// A GPU's queue replays steps by their shape, whichever model's they are.
DecoderSettings on_threads_of(const TpDecoder& target, DecoderSettings settings) {
  if (target.device().is_host()) settings.queue = &target.queue();
  return settings;
}

}  // namespace

DraftModel::DraftModel(TpDecoder& target, ModelSpec spec, const ParameterSource& parameters,
                       DecoderSettings settings)
    : target_(target.scheduler()),
      decoder_(target.device(), *alone_, std::move(spec), parameters,
               on_threads_of(target, std::move(settings))) {}

DraftNetwork::Answer DraftModel::start(const StepRecord& /*step*/,
                                       std::span<const DraftQuery> queries, int64_t candidates) {
  for (const DraftQuery& query : queries) {
    catch_up(query.sequence);
  }
  return predict(queries, candidates);
}

DraftNetwork::Answer DraftModel::extend(std::span<const DraftQuery> queries, int64_t candidates) {
  for (const auto& [sequence, draft] : queries) {
    if (can_read(draft, std::ssize(target_.sequence(sequence).tokens) + std::ssize(draft))) {
      decoder_.scheduler().propose(ids_.at(sequence), draft.back());
    }
  }
  return predict(queries, candidates);
}

void DraftModel::forget(SequenceId sequence) {
  if (const auto entry = ids_.extract(sequence)) decoder_.scheduler().remove(entry.mapped());
}

// Models with one tokenizer may still pad their vocabularies differently.
bool DraftModel::can_read(std::span<const int32_t> tokens, int64_t length) const {
  return length <= decoder_.context() && std::ranges::max(tokens) < decoder_.spec().vocabulary;
}

void DraftModel::catch_up(SequenceId sequence) {
  Scheduler& own = decoder_.scheduler();
  const Sequence& original = target_.sequence(sequence);
  const auto id = ids_.find(sequence);
  const size_t known = id == ids_.end() ? 0 : own.sequence(id->second).tokens.size();
  const std::span<const int32_t> news = std::span(original.tokens).subspan(known);
  if (!can_read(news, std::ssize(original.tokens))) return forget(sequence);
  if (id == ids_.end()) {
    ids_[sequence] =
        own.add(news, /*scores_prompt=*/false, {original.owner.group, original.owner.cache_salt});
    return;
  }
  for (const int32_t token : news.first(news.size() - 1)) {
    own.append(id->second, token);
  }
  // The last token has to be read, for its logits.
  own.drop_draft(id->second);
  own.append(id->second, news.back());
}

DraftNetwork::Answer DraftModel::predict(std::span<const DraftQuery> queries, int64_t candidates) {
  Answer answer{.forecasts = std::vector<Forecast>(queries.size())};
  while (!queries.empty() && decoder_.step()) {
    answer.tokens += decoder_.take_ended_step().value().tokens;
    const std::span<const Prediction> predictions = decoder_.take_predictions();
    if (predictions.empty()) continue;
    const LogitSummary& summary =
        decoder_.summarize_logits(std::min(candidates, decoder_.spec().vocabulary),
                                  std::vector(predictions.size(), LogitSummary::nothing));
    for (size_t index = 0; index < queries.size(); ++index) {
      const auto& [sequence, draft] = queries[index];
      if (!ids_.contains(sequence)) continue;
      const int64_t position = std::ssize(target_.sequence(sequence).tokens) + std::ssize(draft);
      const auto row = std::ranges::find(predictions, Prediction{ids_.at(sequence), position});
      if (row == predictions.end()) continue;
      answer.forecasts[index] = Forecast::from(summary, row - predictions.begin());
    }
  }
  return answer;
}

}  // namespace shardlm
