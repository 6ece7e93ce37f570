// What a run trains on and what it evaluates on: the eval data, or a held-out part of the data.
#pragma once

#include <optional>

#include "train/data/data_check.h"

namespace shardlm {

struct RunData {
  CheckedData training;
  std::optional<CheckedData> evaluation;
};

// Checks both, as check_data() does. A held-out part is of whole records, and depends only on the
// fraction, the seed and which records have targets.
RunData check_run_data(const TrainingJob& job, const ModelSpec& spec, Strategy* strategy,
                       const Notify& notify);

}  // namespace shardlm
