#include "train/data/corpus.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/error.h"

namespace shardlm {
namespace {

std::unique_ptr<Dataset> open_together(Strategy& strategy, const TrainingJob& job,
                                       const ModelSpec& spec, DataCheck& check) {
  std::unique_ptr<Dataset> dataset;
  strategy.agree([&] { dataset = check.open(job.model_folder, spec, job.settings.rows); });
  const int64_t size = dataset->size();
  const std::vector<int64_t> sizes = gather_values<int64_t>(strategy, {&size, 1});
  strategy.agree([&] {
    if (size == sizes.front()) return;
    throw InputError(
        "{}: rank 0 finds {} rows, but rank {} finds {}. Give every host the same file",
        check.name(), sizes.front(), strategy.rank(), size);
  });
  return dataset;
}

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
               std::span<const std::filesystem::path> files, const BatchSettings& batches,
               const DataCheck::Notify& notify)
    : check_(files, strategy.rank() == 0 ? notify : DataCheck::Notify()),
      dataset_(open_together(strategy, job, spec, check_)),
      order_(scan(strategy, batches)) {}

BatchOrder Corpus::scan(Strategy& strategy, const BatchSettings& batches) {
  strategy.agree([&] { check_batch_settings(*dataset_, batches); });
  // In rounds, so that a bad row is reported soon, and no rank waits long for another.
  const int64_t round_records = int64_t{256} * strategy.world_size();
  std::vector<RowSummary> rows;
  rows.reserve(dataset_->size());
  first_rows_.reserve(dataset_->size());
  for (int64_t first = 0; first < dataset_->size(); first += round_records) {
    const int64_t count = std::min(round_records, dataset_->size() - first);
    const Range share = Split::even(count, strategy.world_size()).share(strategy.rank());
    std::vector<RowSummary> own;
    strategy.agree([&] {
      check_.show_progress(first, dataset_->size());
      for (int64_t record = first + share.begin; record < first + share.end; ++record) {
        for (const TokenRow& row : dataset_->rows(record))
          own.push_back(row.summary);
      }
    });
    for (const RowSummary& row : gather_values<RowSummary>(strategy, own)) {
      if (!row.continues_record) first_rows_.push_back(std::ssize(rows));
      rows.push_back(row);
      check_.add(row);
      checksum_ = (checksum_ ^ row.checksum) * 0x100000001B3U;
    }
  }

  const DataTotals& totals = check_.totals();
  summary_.rows = totals.rows;
  summary_.cut_rows = totals.cut_rows;
  summary_.rows_without_targets = totals.rows_without_targets;
  summary_.tokens = totals.tokens;
  summary_.targets = totals.targets;
  strategy.agree([&] {
    if (totals.targets == 0) {
      throw InputError("{}: no row has a token to predict{}. --dry-run shows the rows",
                       check_.name(), totals.cut_rows > 0 ? " within --max-length" : "");
    }
    // The model's folder may be gone by the time that this rank meets its first text.
    if (totals.has(RowSource::text) || has_preferences()) dataset_->load_tokenizer();
    check_.finish();
  });
  return {rows, batches, dataset_->max_length()};
}

std::string Corpus::fingerprint() const {
  return fmt::format("{} rows of {} tokens, checksum {:016x}", summary_.rows, summary_.tokens,
                     checksum_);
}

bool Corpus::could_have_given(std::string_view first_fingerprint) const {
  std::istringstream words{std::string(first_fingerprint)};
  int64_t rows = 0;
  int64_t tokens = 0;
  std::string skipped;
  words >> rows >> skipped >> skipped >> tokens;
  const DataTotals& totals = check_.totals();
  // The number of its windows follows that of its tokens.
  if (totals.has(RowSource::plain_text)) {
    return tokens > 0 && std::abs(tokens - totals.tokens) <= totals.tokens / 4;
  }
  if (rows != dataset_->size()) return false;
  return totals.has(RowSource::text) ||
         (totals.has(RowSource::masked_ids) && tokens == totals.tokens);
}

TrainingTokens Corpus::tokens_of(const MicroBatch& examples, bool keeps_ends) const {
  TrainingTokens tokens;
  for (const Example& example : examples) {
    for (int64_t row = example.rows.begin; row < example.rows.end;) {
      const auto first = std::ranges::upper_bound(first_rows_, row) - 1;
      const std::vector<TokenRow> rows = dataset_->rows(first - first_rows_.begin());
      do {
        append_row(rows.at(row - *first), keeps_ends, tokens);
      } while (++row < std::min(example.rows.end, *first + std::ssize(rows)));
    }
  }
  return tokens;
}

}  // namespace shardlm
