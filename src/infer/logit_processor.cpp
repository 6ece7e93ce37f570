#include "infer/logit_processor.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "device/arena.h"

namespace shardlm {
namespace {

// How many of the device's best candidates settle the choice, or 0 if they cannot.
int64_t best_needed(const Sampling& sampling, int64_t vocabulary) {
  const int64_t count = std::min(deciding_candidates(sampling), vocabulary);
  return count <= max_candidates ? count : 0;
}

TopCandidates lay_out_results(Arena& arena, int64_t rows, int64_t count) {
  return {.ids = arena.take(DType::i32, rows, count),
          .values = arena.take(DType::f32, rows, count),
          .log_sums = arena.take(DType::f32, rows, 1)};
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
}

void LogitProcessor::set_sampling(SequenceId sequence, const Sampling& sampling) {
  samplings_[sequence] = sampling;
}

std::span<const Choice> LogitProcessor::forward() {
  choices_.clear();
  const Predictions predictions = decoder_.take_predictions();
  if (predictions.sequences.empty()) return choices_;

  const int64_t fetched = fetch_best(predictions);
  for (int64_t row = 0; row < predictions.logits.rows; ++row) {
    if (!std::isfinite(log_sums_[row])) {
      throw InputError("the model's logits are not finite; its weights may be damaged");
    }
    const SequenceId id = predictions.sequences[row];
    const int64_t count = best_needed(samplings_.at(id), predictions.logits.columns);
    const Candidate chosen =
        count > 0 ? choose_among_best(id, row * fetched, count)
                  : choose_among_all(id, predictions.logits.slice_rows({row, row + 1}));
    choices_.push_back({id, chosen.id, chosen.score - log_sums_[row]});
    decoder_.scheduler().append(id, chosen.id);
  }
  return choices_;
}

// Returns how many candidates each row now has in best_ids_ and best_logits_.
int64_t LogitProcessor::fetch_best(const Predictions& predictions) {
  int64_t count = 1;
  for (const SequenceId id : predictions.sequences) {
    count = std::max(count, best_needed(samplings_.at(id), predictions.logits.columns));
  }
  const int64_t rows = predictions.logits.rows;
  Arena arena(device_memory_.get());
  TopCandidates kernel = lay_out_results(arena, rows, count);
  kernel.logits = predictions.logits;

  Queue& queue = decoder_.queue();
  queue.run(kernel);
  queue.download(kernel.ids, Tensor::dense(best_ids_.data(), DType::i32, rows, count));
  queue.download(kernel.values, Tensor::dense(best_logits_.data(), DType::f32, rows, count));
  queue.download(kernel.log_sums, Tensor::dense(log_sums_.data(), DType::f32, rows, 1));
  queue.sync();
  return count;
}

int32_t LogitProcessor::sample(SequenceId id) {
  const Sampling& sampling = samplings_.at(id);
  const int64_t position = std::ssize(decoder_.scheduler().sequence(id).tokens);
  return draw(keep_likely(sampling, candidates_), sampling.seed, position);
}

Candidate LogitProcessor::choose_among_best(SequenceId id, int64_t first, int64_t count) {
  candidates_.clear();
  for (int64_t index = first; index < first + count; ++index) {
    candidates_.push_back({best_ids_[index], best_logits_[index]});
  }
  const int32_t token = sample(id);
  const auto place = std::find(best_ids_.begin() + first, best_ids_.end(), token);
  return {token, best_logits_[place - best_ids_.begin()]};
}

Candidate LogitProcessor::choose_among_all(SequenceId id, const Tensor& logits) {
  all_logits_.resize(logits.columns);
  decoder_.queue().download(logits,
                            Tensor::dense(all_logits_.data(), DType::f32, 1, logits.columns));
  decoder_.queue().sync();
  const Sequence& sequence = decoder_.scheduler().sequence(id);
  penalize(samplings_.at(id), all_logits_, sequence.tokens, sequence.prompt_length, candidates_);
  const int32_t token = sample(id);
  return {token, all_logits_[token]};
}

}  // namespace shardlm
