#include "train/corpus.h"

#include <algorithm>

#include "base/error.h"

namespace shardlm {
namespace {

std::unique_ptr<Dataset> open_together(Strategy& strategy, const TrainingJob& job,
                                       const ModelSpec& spec, const std::filesystem::path& file) {
  std::unique_ptr<Dataset> dataset;
  strategy.agree([&] { dataset = open_dataset(file, job.model_folder, spec, job.settings.rows); });
  const int64_t size = dataset->size();
  const std::vector<int64_t> sizes = gather_values<int64_t>(strategy, {&size, 1});
  strategy.agree([&] {
    if (size == sizes.front()) return;
    throw InputError(
        "{}: rank 0 finds {} rows, but rank {} finds {}. Give every host the same file",
        file.string(), sizes.front(), strategy.rank(), size);
  });
  return dataset;
}

// Tokens after the last one that predicts have no effect on the loss, and are left out.
void append_row(const TokenRow& row, TrainingTokens& tokens) {
  const auto start = static_cast<int32_t>(tokens.ids.size());
  int32_t length = 0;
  for (int32_t position = 1; position < std::ssize(row.labels); ++position) {
    if (row.labels[position] == ignored_label) continue;
    tokens.predicting.push_back(start + position - 1);
    tokens.targets.push_back(row.labels[position]);
    length = position;
  }
  for (int32_t position = 0; position < length; ++position) {
    tokens.ids.push_back(row.ids[position]);
    tokens.positions.push_back(position);
  }
  if (length > 0) tokens.bounds.push_back(start + length);
}

}  // namespace

Corpus::Corpus(Strategy& strategy, const TrainingJob& job, const ModelSpec& spec,
               const std::filesystem::path& file, const BatchSettings& batches)
    : dataset_(open_together(strategy, job, spec, file)), order_(scan(strategy, file, batches)) {}

BatchOrder Corpus::scan(Strategy& strategy, const std::filesystem::path& file,
                        const BatchSettings& batches) {
  // In rounds, so that a bad row is reported soon, and no rank waits long for another.
  const int64_t round_rows = int64_t{1024} * strategy.world_size();
  std::vector<RowSummary> rows;
  rows.reserve(dataset_->size());
  for (int64_t first = 0; first < dataset_->size(); first += round_rows) {
    const int64_t count = std::min(round_rows, dataset_->size() - first);
    const Range share = Split::even(count, strategy.world_size()).share(strategy.rank());
    std::vector<RowSummary> own;
    strategy.agree([&] {
      for (int64_t row = first + share.begin; row < first + share.end; ++row) {
        own.push_back(dataset_->summary(row));
      }
    });
    const std::vector<RowSummary> all = gather_values<RowSummary>(strategy, own);
    rows.insert(rows.end(), all.begin(), all.end());
  }

  summary_.rows = std::ssize(rows);
  for (const RowSummary& row : rows) {
    summary_.cut_rows += row.was_cut ? 1 : 0;
    summary_.rows_without_targets += row.targets == 0 ? 1 : 0;
    summary_.tokens += row.tokens;
    summary_.targets += row.targets;
    checksum_ = (checksum_ ^ row.checksum) * 0x100000001B3U;
  }
  strategy.agree([&] {
    if (summary_.targets > 0) return;
    throw InputError("{}: no row has a token to predict{}. --dry-run shows the rows", file.string(),
                     summary_.cut_rows > 0 ? " within --max-length" : "");
  });
  return {rows, batches, dataset_->max_length()};
}

std::string Corpus::fingerprint() const {
  return fmt::format("{} rows of {} tokens, checksum {:016x}", summary_.rows, summary_.tokens,
                     checksum_);
}

TrainingTokens Corpus::tokens_of(const MicroBatch& examples) const {
  TrainingTokens tokens;
  for (const Example& example : examples) {
    for (int64_t row = example.rows.begin; row < example.rows.end; ++row) {
      append_row(dataset_->row(row), tokens);
    }
  }
  return tokens;
}

}  // namespace shardlm
