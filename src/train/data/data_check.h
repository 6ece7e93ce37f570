// The check of every row that comes before a run, on all ranks and threads.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "train/data/data_summary.h"
#include "train/data/dataset.h"
#include "train/sharding/strategy.h"
#include "train/trainer.h"

namespace shardlm {

struct DataTotals {
  int64_t rows = 0;
  int64_t cut_rows = 0;
  int64_t rows_without_targets = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  // Beyond one for each record, or two for a pair.
  int64_t added_rows = 0;
  bool spells_control_tokens = false;
  std::bitset<5> sources;

  void add(const RowSummary& row);
  bool has(RowSource source) const { return sources[static_cast<size_t>(source)]; }
};

struct CheckedData {
  // Of the paths, for messages.
  std::string name;
  std::shared_ptr<const Dataset> dataset;
  DataSummary summary;
  DataTotals totals;
  // The summary is one that an earlier run left in the output.
  bool is_recalled = false;
};

// May be empty.
using Notify = std::function<void(const std::string&)>;

// Of the job's data or its eval data. It is collective unless `strategy` is null, and the first bad
// row throws on every rank. On rank 0, `notify` is told how the check is going, and where the rows
// are not what the files would suggest.
CheckedData check_data(const TrainingJob& job, const ModelSpec& spec, DataUse use,
                       Strategy* strategy, const Notify& notify);

}  // namespace shardlm
