#include "infer/logit_processor.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "device/arena.h"

namespace shardlm {
namespace {

static_assert(max_top_logprobs <= max_candidates);

// How many of the device's best candidates settle the choice, or 0 if they cannot.
int64_t best_needed(const SamplingRules& rules, int64_t vocabulary) {
  const int64_t count = std::min(deciding_candidates(rules.sampling), vocabulary);
  return count <= max_candidates && !rules.grammar ? count : 0;
}

TopCandidates lay_out_results(Arena& arena, int64_t rows, int64_t count) {
  return {.ids = arena.take(DType::i32, rows, count),
          .values = arena.take(DType::f32, rows, count),
          .log_sums = arena.take(DType::f32, rows, 1)};
}

void keep_allowed(std::span<const uint32_t> mask, std::span<float> logits) {
  constexpr float never = -std::numeric_limits<float>::infinity();
  for (size_t first = 0; first < logits.size(); first += 32) {
    const auto group = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    const uint32_t allowed = mask[first / 32];
    if (allowed == 0) std::ranges::fill(group, never);
    if (allowed == 0 || ~allowed == 0) continue;
    for (size_t bit = 0; bit < group.size(); ++bit) {
      if (((allowed >> bit) & 1) == 0) group[bit] = never;
    }
  }
}

}  // namespace

LogitProcessor::LogitProcessor(TpDecoder& decoder) : decoder_(decoder) {
  const int64_t rows = decoder.limits().sequences;
  Arena arena(nullptr);
  lay_out_results(arena, rows, max_candidates);
  device_memory_ = decoder.device().allocate(arena.used_bytes(), MemoryUse::dense);
  best_ids_.resize(rows * max_candidates);
  best_logits_.resize(rows * max_candidates);
  log_sums_.resize(rows);
  chosen_logits_.resize(rows);
}

void LogitProcessor::set_rules(SequenceId sequence, SamplingRules rules) {
  rules_.insert_or_assign(sequence, std::move(rules));
}

std::span<const Choice> LogitProcessor::forward() {
  choices_.clear();
  const Predictions predictions = decoder_.take_predictions();
  if (predictions.rows.empty()) return choices_;

  fetch_best(predictions);
  for (int64_t row = 0; row < predictions.logits.rows; ++row) {
    Choice& choice = choices_.emplace_back();
    choice.sequence = predictions.rows[row].sequence;
    choice.has_finite_logits = std::isfinite(log_sums_[row]);
    try {
      if (!choice.has_finite_logits) {
        throw InputError("the model's logits are not finite; its weights may be damaged");
      }
      choose(predictions, row);
    } catch (const InputError& error) {
      choice.fault = error.what();
    }
  }
  decoder_.queue().sync();
  for (size_t row = 0; row < choices_.size(); ++row) {
    choices_[row].token.logprob = chosen_logits_[row] - log_sums_[row];
  }
  return choices_;
}

void LogitProcessor::fetch_best(const Predictions& predictions) {
  const int64_t vocabulary = predictions.logits.columns;
  best_count_ = 1;
  for (const Prediction& prediction : predictions.rows) {
    const SamplingRules& rules = rules_.at(prediction.sequence);
    best_count_ = std::max(
        {best_count_, best_needed(rules, vocabulary), std::min(rules.top_logprobs, vocabulary)});
  }
  const int64_t rows = predictions.logits.rows;
  Arena arena(device_memory_.get());
  TopCandidates kernel = lay_out_results(arena, rows, best_count_);
  kernel.logits = predictions.logits;

  Queue& queue = decoder_.queue();
  queue.run(kernel);
  queue.download(kernel.ids, Tensor::dense(best_ids_.data(), DType::i32, rows, best_count_));
  queue.download(kernel.values, Tensor::dense(best_logits_.data(), DType::f32, rows, best_count_));
  queue.download(kernel.log_sums, Tensor::dense(log_sums_.data(), DType::f32, rows, 1));
  queue.sync();
}

// Fills in the row's choice. Its token's logit is in chosen_logits_ after the next sync.
void LogitProcessor::choose(const Predictions& predictions, int64_t row) {
  const int64_t position = predictions.rows[row].position;
  const Tensor logits = predictions.logits.slice_rows({row, row + 1});
  Choice& choice = choices_[row];
  SamplingRules& rules = rules_.at(choice.sequence);
  const Sequence& sequence = decoder_.scheduler().sequence(choice.sequence);

  int32_t& token = choice.token.id;
  choice.is_in_prompt = position < std::ssize(sequence.tokens);
  if (choice.is_in_prompt) {
    token = sequence.tokens[position];
  } else if (const int64_t count = best_needed(rules, logits.columns); count > 0) {
    token =
        draw(keep_likely(rules.sampling, best_of(row, count)), uniform(rules.sampling, position));
  } else {
    token = choose_among_all(rules, sequence, logits);
    choice.completes_grammar = rules.grammar && rules.grammar->complete();
  }
  if (!choice.is_in_prompt) decoder_.scheduler().append(choice.sequence, token);

  const std::span<const Candidate> best = best_of(row, best_count_);
  for (const auto& [id, logit] : best.first(std::min(rules.top_logprobs, best_count_))) {
    choice.token.top.push_back({id, logit - log_sums_[row]});
  }
  if (const auto place = std::ranges::find(best, token, &Candidate::id); place != best.end()) {
    chosen_logits_[row] = place->score;
  } else {
    decoder_.queue().download(logits.slice_columns({token, token + 1}),
                              Tensor::dense(&chosen_logits_[row], DType::f32, 1, 1));
  }
}

int32_t LogitProcessor::choose_among_all(SamplingRules& rules, const Sequence& sequence,
                                         const Tensor& logits) {
  all_logits_.resize(logits.columns);
  decoder_.queue().download(logits,
                            Tensor::dense(all_logits_.data(), DType::f32, 1, logits.columns));
  decoder_.queue().sync();
  sampler_.penalize(rules.sampling, sequence.tokens, sequence.prompt_length, all_logits_);
  if (rules.grammar) keep_allowed(rules.grammar->allowed_tokens(), all_logits_);
  const auto token = sampler_.choose(rules.sampling, all_logits_, std::ssize(sequence.tokens));
  if (!token) throw InputError("the model gives no chance to any token that may come next");
  if (rules.grammar) rules.grammar->accept(*token);
  return *token;
}

std::span<Candidate> LogitProcessor::best_of(int64_t row, int64_t count) {
  candidates_.clear();
  for (int64_t index = row * best_count_; index < (row * best_count_) + count; ++index) {
    candidates_.push_back({best_ids_[index], best_logits_[index]});
  }
  return candidates_;
}

}  // namespace shardlm
