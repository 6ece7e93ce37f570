// Scores a text file on a job's ranks.
#pragma once

#include <functional>
#include <string>

#include "infer/perplexity.h"
#include "runtime/model.h"

namespace shardlm {

// Collective. Only rank 0 reads the file, hears of progress and gets the score.
TextScore score_file(const Rank& rank, const OpenedModel& model, const std::string& file,
                     int64_t window, const std::function<void(const TextScore&)>& on_progress);

}  // namespace shardlm
