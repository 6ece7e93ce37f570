// A data set once every row has been checked: its totals, its batches and their tokens.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/tape/tape.h"
#include "train/data/batches.h"
#include "train/data/run_data.h"
#include "train/sharding/strategy.h"
#include "train/trainer.h"

namespace shardlm {

class Corpus {
 public:
  // Of the rows to train on. Collective, as check_run_data(). Files with nothing to predict throw
  // on every rank too.
  Corpus(Strategy& strategy, const TrainingJob& job, const ModelSpec& spec, const Notify& notify);
  // The same for data that has been checked, whose first part is for that `use`.
  Corpus(Strategy& strategy, const TrainingJob& job, RunData data, DataUse use, Notify notify);

  // The rows to evaluate on, or null.
  Corpus* evaluation() { return evaluation_.get(); }

  // For a run that is sure to start. It frees what was known of each row. After a long check, rank
  // 0 first leaves that in the job's output.
  void keep_summary();

  // With the fields that describe the data filled in.
  const RunSummary& summary() const { return summary_; }
  // Equal for two files if their rows give the same tokens. It covers a held-out part too.
  const std::string& fingerprint() const { return fingerprint_; }
  // Whether shardlm 0.1, which read text and masks by other rules, may have made that fingerprint
  // of these files.
  bool could_have_given(std::string_view first_fingerprint) const;
  int64_t max_length() const { return dataset().max_length(); }
  // Then each example is a pair, the one numbered `rows.begin / 2`, and tokens_of() gives its
  // chosen sequence and then its rejected one.
  bool has_preferences() const { return dataset().has_preferences(); }
  const Dataset& dataset() const { return *checked_.dataset; }

  BatchOrder& order() { return order_; }
  // Tokens after a row's last one that predicts change no target's loss, and are usually left out.
  TrainingTokens tokens_of(const MicroBatch& examples, bool keeps_ends) const;

 private:
  CheckedData checked_;
  // Unset if the summary is not this rank's to write.
  std::optional<std::filesystem::path> summary_file_;
  Notify notify_;
  // Of each record.
  std::vector<uint32_t> first_rows_;
  RunSummary summary_;
  std::string fingerprint_;
  BatchOrder order_;
  std::unique_ptr<Corpus> evaluation_;
};

}  // namespace shardlm
