// The check of every row that comes before a run, on all ranks and threads.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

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
  // The job's output has the summary already, or is given it by the other part of the data.
  bool is_saved = false;
  // By row, where a part of the data is held out: those of the other part. Else empty.
  std::vector<bool> is_left_out;
  // Of the rest.
  DataTotals totals;

  bool has_row(int64_t row) const { return is_left_out.empty() || !is_left_out[row]; }
};

// May be empty.
using Notify = std::function<void(const std::string&)>;

// Strategy::agree(), or just the work if `strategy` is null.
void agree_if_ranks(Strategy* strategy, const std::function<void()>& work);

// Of the job's data or its eval data. It is collective unless `strategy` is null, and the first bad
// row throws on every rank. On rank 0, `notify` is told how the check is going, and where the rows
// are not what the files would suggest.
CheckedData check_data(const TrainingJob& job, const ModelSpec& spec, DataUse use,
                       Strategy* strategy, const Notify& notify);

}  // namespace shardlm
