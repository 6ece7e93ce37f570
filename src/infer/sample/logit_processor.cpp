#include "infer/sample/logit_processor.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace shardlm {
namespace {

static_assert(max_top_logprobs <= max_candidates);

// How many of the device's best candidates settle the choice, or 0 if they cannot.
int64_t best_needed(const SamplingRules& rules, int64_t vocabulary) {
  const int64_t count = std::min(deciding_candidates(rules.sampling), vocabulary);
  return count <= max_candidates && !rules.grammar && !rules.thought_budget ? count : 0;
}

// The token that closes a thought, if it is due and the grammar has room for it.
std::optional<int32_t> dictated_token(SamplingRules& rules, int64_t vocabulary) {
  const auto id = rules.thought_budget ? rules.thought_budget->next() : std::nullopt;
  const bool fits = id && *id < vocabulary && (!rules.grammar || rules.grammar->allows(*id));
  return fits ? id : std::nullopt;
}

void keep_allowed(std::span<const uint32_t> mask, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const auto group = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    const uint32_t allowed = mask[first / 32];
    if (allowed == 0) std::ranges::fill(group, ruled_out);
    if (allowed == 0 || ~allowed == 0) continue;
    for (size_t bit = 0; bit < group.size(); ++bit) {
      if (((allowed >> bit) & 1) == 0) group[bit] = ruled_out;
    }
  }
}

}  // namespace

void LogitProcessor::set_rules(SequenceId sequence, SamplingRules rules) {
  rules_.insert_or_assign(sequence, std::move(rules));
}

void LogitProcessor::forward(const std::function<void(const Choice&)>& take) {
  const std::span<const Prediction> predictions = decoder_.take_predictions();
  if (predictions.empty()) return;

  Scheduler& scheduler = decoder_.scheduler();
  const LogitSummary& logits = summary(predictions);
  // What a wrong token leaves in the cache gets no weight, but zero times NaN is not zero.
  for (int64_t row = 0; row < std::ssize(predictions); ++row) {
    const SequenceId id = predictions[row].sequence;
    if (std::isfinite(logits.log_sum(row)) || !rules_.contains(id)) continue;
    if (scheduler.sequence(id).draft.empty()) continue;
    scheduler.restart(id);
    take({.sequence = id, .has_restarted = true});
  }

  for (int64_t row = 0; row < std::ssize(predictions); ++row) {
    const auto [id, position] = predictions[row];
    // It was removed while its step was under way, or at an earlier row.
    if (!rules_.contains(id)) continue;
    const Sequence& sequence = scheduler.sequence(id);
    if (position >= std::ssize(sequence.tokens) && !sequence.awaits_token) continue;
    Choice choice{.sequence = id, .has_finite_logits = std::isfinite(logits.log_sum(row))};
    try {
      if (!choice.has_finite_logits) {
        throw InputError("the model's logits are not finite; its weights may be damaged");
      }
      choose(logits, row, position, choice);
    } catch (const InputError& error) {
      choice.fault = error.what();
    }
    take(choice);
  }
}

const LogitSummary& LogitProcessor::summary(std::span<const Prediction> predictions) {
  const int64_t vocabulary = decoder_.spec().vocabulary;
  int64_t count = 1;
  requested_ids_.clear();
  for (const auto& [sequence, position] : predictions) {
    int32_t& requested_id = requested_ids_.emplace_back(LogitSummary::nothing);
    const auto rules = rules_.find(sequence);
    if (rules == rules_.end()) continue;
    const int64_t needed = best_needed(rules->second, vocabulary);
    count = std::max({count, needed, std::min(rules->second.top_logprobs, vocabulary)});
    const std::vector<int32_t>& tokens = decoder_.scheduler().sequence(sequence).tokens;
    if (position < std::ssize(tokens)) {
      requested_id = tokens[position];
    } else if (needed == 0) {
      requested_id = LogitSummary::whole_row;
    }
  }
  return decoder_.summarize_logits(count, requested_ids_);
}

void LogitProcessor::choose(const LogitSummary& summary, int64_t row, int64_t position,
                            Choice& choice) {
  SamplingRules& rules = rules_.at(choice.sequence);
  const Sequence& sequence = decoder_.scheduler().sequence(choice.sequence);
  const int64_t vocabulary = decoder_.spec().vocabulary;

  Candidate chosen;
  choice.is_in_prompt = position < std::ssize(sequence.tokens);
  if (choice.is_in_prompt) {
    chosen = {sequence.tokens[position], summary.picked(row)};
  } else if (const int64_t count = best_needed(rules, vocabulary); count > 0) {
    const std::vector<Candidate> best = summary.best(row, count);
    std::vector<Candidate> weighed = best;
    const int32_t id = draw(keep_likely(rules.sampling, weighed), Noise(rules.sampling, position));
    chosen = *std::ranges::find(best, id, &Candidate::id);
  } else {
    chosen = choose_among_all(rules, choice.sequence, row);
    choice.completes_grammar = rules.grammar && rules.grammar->complete();
  }
  if (!choice.is_in_prompt) decoder_.scheduler().append(choice.sequence, chosen.id);

  choice.token.id = chosen.id;
  choice.token.logprob = chosen.score - summary.log_sum(row);
  for (const auto& [id, logit] : summary.best(row, std::min(rules.top_logprobs, vocabulary))) {
    choice.token.top.push_back({id, logit - summary.log_sum(row)});
  }
}

Candidate LogitProcessor::choose_among_all(SamplingRules& rules, SequenceId id, int64_t row) {
  Scheduler& scheduler = decoder_.scheduler();
  const Sequence& sequence = scheduler.sequence(id);
  const Tensor logits = decoder_.logits({row, row + 1});
  Queue& queue = decoder_.queue();
  all_logits_.resize(logits.columns);
  queue.download(logits, Tensor::dense(all_logits_.data(), DType::f32, 1, logits.columns));
  queue.sync();
  std::span<const TokenCounts::Count> counts;
  if (has_penalty(rules.sampling)) counts = scheduler.count_tokens(id);
  RowSampler::penalize(rules.sampling, counts, all_logits_);
  std::optional<int32_t> token = dictated_token(rules, logits.columns);
  if (!token) {
    if (rules.grammar) keep_allowed(rules.grammar->allowed_tokens(), all_logits_);
    token = sampler_.choose(rules.sampling, all_logits_, std::ssize(sequence.tokens));
  }
  if (!token) throw InputError("the model gives no chance to any token that may come next");
  rules.accept(*token);

  Candidate chosen{*token, all_logits_[*token]};
  if (has_penalty(rules.sampling) || !rules.sampling.logit_bias.empty()) {
    queue.download(logits.slice_columns({*token, *token + 1}),
                   Tensor::dense(&chosen.score, DType::f32, 1, 1));
    queue.sync();
  }
  return chosen;
}

}  // namespace shardlm
