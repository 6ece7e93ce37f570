// Which rows make up each update, and which rank takes which. It sees only integers, so every rank
// works out the same plan for itself.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "train/data/data_settings.h"
#include "train/data/dataset.h"

namespace shardlm {

// A row of the data set, a pack of consecutive rows, or a chosen row and its rejected one.
struct Example {
  Range rows;
  int64_t tokens = 0;
  int64_t targets = 0;
};

// Throws InputError if the settings cannot be used on that data.
void check_batch_settings(const Dataset& data, const BatchSettings& settings);

// The order depends on the rows and the settings alone, never on the ranks or the host. Rows
// without targets are left out, as are those marked so, though a pack's range may have them.
class BatchOrder {
 public:
  BatchOrder(std::span<const RowSummary> rows, const BatchSettings& settings, int64_t max_length,
             const std::vector<bool>& is_left_out = {});

  // A short last batch counts. If there is none at all, nothing else may be asked.
  int64_t steps_per_epoch() const;
  int64_t longest_example() const;

  // The examples of the update that follows `steps_done` others. Each epoch has its own shuffle.
  std::vector<Example> batch(int64_t steps_done);

 private:
  // Half the size of an Example, as every rank has one for each.
  struct Entry {
    uint32_t begin = 0;
    uint32_t end = 0;
    int32_t tokens = 0;
    int32_t targets = 0;
  };

  void order_epoch(int64_t epoch);

  BatchSettings settings_;
  std::vector<Entry> examples_;
  // The examples' numbers, as shuffled for one epoch.
  std::vector<uint32_t> order_;
  int64_t ordered_epoch_ = -1;
};

// A micro-batch keeps within both, but always has room for one example.
struct MicroBatchLimits {
  int64_t examples = 1;
  int64_t tokens = 1;
};

using MicroBatch = std::vector<Example>;

// One rank's part of a batch. Tokens are dealt to the ranks in proportion to `shares`, as nearly as
// whole examples allow. Every rank gets the same number of micro-batches, at least one, of about
// the same size; some may be empty.
std::vector<MicroBatch> deal_batch(std::span<const Example> batch, std::span<const double> shares,
                                   int rank, MicroBatchLimits limits);

}  // namespace shardlm
