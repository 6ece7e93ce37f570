#include "train/data/corpus.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "formats/files/durable_file.h"

namespace shardlm {
namespace {

// Fewer are checked in well under a second.
constexpr int64_t least_tokens_to_keep_summary = 100'000;

constexpr BatchSettings evaluation_batches{.batch_size = 256, .shuffle = false};

void append_row(const TokenRow& row, bool keeps_end, TrainingTokens& tokens) {
  const auto start = static_cast<int32_t>(tokens.ids.size());
  int32_t length = 0;
  for (int32_t position = 1; position < std::ssize(row.labels); ++position) {
    if (row.labels[position] == ignored_label) continue;
    tokens.predicting.push_back(start + position - 1);
    tokens.targets.push_back(row.labels[position]);
    length = keeps_end ? static_cast<int32_t>(row.ids.size()) : position;
  }
  for (int32_t position = 0; position < length; ++position) {
    tokens.ids.push_back(row.ids[position]);
    tokens.positions.push_back(position);
  }
  if (length > 0) tokens.bounds.push_back(start + length);
}

}  // namespace

Corpus::Corpus(Strategy& strategy, const TrainingJob& job, const ModelSpec& spec,
               const Notify& notify)
    : Corpus(strategy, job, check_run_data(job, spec, &strategy, notify), DataUse::training,
             notify) {}

Corpus::Corpus(Strategy& strategy, const TrainingJob& job, RunData data, DataUse use, Notify notify)
    : checked_(std::move(data.training)),
      notify_(std::move(notify)),
      order_(checked_.summary.rows,
             use == DataUse::training ? job.settings.batches : evaluation_batches, max_length(),
             checked_.is_left_out) {
  const std::vector<RowSummary>& rows = checked_.summary.rows;
  first_rows_.reserve(dataset().size());
  int64_t all_tokens = 0;
  uint64_t checksum = 0;
  for (uint32_t index = 0; index < rows.size(); ++index) {
    if (!rows[index].continues_record) first_rows_.push_back(index);
    all_tokens += rows[index].tokens;
    checksum = (checksum ^ rows[index].checksum) * 0x100000001B3U;
  }
  fingerprint_ =
      fmt::format("{} rows of {} tokens, checksum {:016x}", rows.size(), all_tokens, checksum);

  const DataTotals& totals = checked_.totals;
  summary_.rows = totals.rows;
  summary_.cut_rows = totals.cut_rows;
  summary_.rows_without_targets = totals.rows_without_targets;
  summary_.tokens = totals.tokens;
  summary_.targets = totals.targets;
  summary_.has_pairs = has_preferences();
  if (strategy.is_main_worker() && job.output && !checked_.is_saved &&
      all_tokens >= least_tokens_to_keep_summary) {
    summary_file_ = summary_file_in(*job.output, use);
  }
  strategy.agree([&] {
    if (totals.targets == 0) {
      throw InputError("{}: no row has a token to predict{}. --dry-run shows the rows",
                       checked_.name, totals.cut_rows > 0 ? " within --max-length" : "");
    }
    // The model's folder may be gone by the time that this rank meets its first text.
    if (totals.has(RowSource::text) || has_preferences()) dataset().load_tokenizer();
  });
  if (!data.evaluation) return;
  evaluation_ = std::make_unique<Corpus>(strategy, job, RunData{std::move(*data.evaluation)},
                                         DataUse::evaluation, notify_);
  summary_.eval_rows = evaluation_->summary().rows;
}

void Corpus::keep_summary() {
  if (evaluation_) evaluation_->keep_summary();
  const DataSummary summary = std::exchange(checked_.summary, {});
  if (!summary_file_) return;
  try {
    write_summary(*summary_file_, summary);
  } catch (const WriteError& error) {
    if (notify_) notify_(fmt::format("{}. A resumed run will check its data again", error.what()));
  }
}

bool Corpus::could_have_given(std::string_view first_fingerprint) const {
  std::istringstream words{std::string(first_fingerprint)};
  int64_t rows = 0;
  int64_t tokens = 0;
  std::string skipped;
  words >> rows >> skipped >> skipped >> tokens;
  const DataTotals& totals = checked_.totals;
  // The number of its windows follows that of its tokens.
  if (totals.has(RowSource::plain_text)) {
    return tokens > 0 && std::abs(tokens - totals.tokens) <= totals.tokens / 4;
  }
  if (rows != dataset().size()) return false;
  return totals.has(RowSource::text) ||
         (totals.has(RowSource::masked_ids) && tokens == totals.tokens);
}

TrainingTokens Corpus::tokens_of(const MicroBatch& examples, bool keeps_ends) const {
  TrainingTokens tokens;
  for (const Example& example : examples) {
    for (int64_t row = example.rows.begin; row < example.rows.end;) {
      if (!checked_.has_row(row)) {
        ++row;
        continue;
      }
      const auto first = std::ranges::upper_bound(first_rows_, static_cast<uint32_t>(row)) - 1;
      const std::vector<TokenRow> rows = dataset().rows(first - first_rows_.begin());
      do {
        append_row(rows.at(row - *first), keeps_ends, tokens);
      } while (++row < std::min(example.rows.end, *first + std::ssize(rows)));
    }
  }
  return tokens;
}

}  // namespace shardlm
