// A data set once every row has been checked: its totals, its batches and their tokens.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/tape/tape.h"
#include "train/data/batches.h"
#include "train/data/data_check.h"
#include "train/sharding/strategy.h"
#include "train/trainer.h"

namespace shardlm {

class Corpus {
 public:
  // Collective: each rank checks a share of the rows. The first bad row throws on every rank, and
  // so do files with nothing to predict. On rank 0, `notify` is told how the check is going.
  Corpus(Strategy& strategy, const TrainingJob& job, const ModelSpec& spec,
         std::span<const std::filesystem::path> files, const BatchSettings& batches,
         const DataCheck::Notify& notify);

  // With the fields that describe the data filled in.
  const RunSummary& summary() const { return summary_; }
  // Equal for two files if their rows give the same tokens.
  std::string fingerprint() const;
  // Whether shardlm 0.1, which read text and masks by other rules, may have made that fingerprint
  // of these files.
  bool could_have_given(std::string_view first_fingerprint) const;
  int64_t max_length() const { return dataset_->max_length(); }
  // Then each example is a pair, the one numbered `rows.begin / 2`, and tokens_of() gives its
  // chosen sequence and then its rejected one.
  bool has_preferences() const { return dataset_->has_preferences(); }
  const Dataset& dataset() const { return *dataset_; }

  BatchOrder& order() { return order_; }
  // Tokens after a row's last one that predicts change no target's loss, and are usually left out.
  TrainingTokens tokens_of(const MicroBatch& examples, bool keeps_ends) const;

 private:
  // Sets the members that come before order_.
  BatchOrder scan(Strategy& strategy, const BatchSettings& batches);

  DataCheck check_;
  std::unique_ptr<Dataset> dataset_;
  // Of each record.
  std::vector<int64_t> first_rows_;
  RunSummary summary_;
  uint64_t checksum_ = 0;
  BatchOrder order_;
};

}  // namespace shardlm
