// A data set once every row has been checked: its totals, its batches and their tokens.
#pragma once

#include <memory>
#include <string>

#include "model/tape.h"
#include "train/batches.h"
#include "train/strategy.h"
#include "train/trainer.h"

namespace shardlm {

class Corpus {
 public:
  // Collective: each rank checks a share of the rows. The first bad row throws on every rank, and
  // so does a file with nothing to predict.
  Corpus(Strategy& strategy, const TrainingJob& job, const ModelSpec& spec,
         const std::filesystem::path& file, const BatchSettings& batches);

  // With the fields that describe the data filled in.
  const RunSummary& summary() const { return summary_; }
  // Equal for two files if their rows give the same tokens.
  std::string fingerprint() const;
  int64_t max_length() const { return dataset_->max_length(); }

  BatchOrder& order() { return order_; }
  TrainingTokens tokens_of(const MicroBatch& examples) const;

 private:
  // Sets the members that come before order_.
  BatchOrder scan(Strategy& strategy, const std::filesystem::path& file,
                  const BatchSettings& batches);

  std::unique_ptr<Dataset> dataset_;
  RunSummary summary_;
  uint64_t checksum_ = 0;
  BatchOrder order_;
};

}  // namespace shardlm
