#include "cli/train_split.h"

#include <algorithm>
#include <numeric>

#include "cli/auto_split.h"
#include "comm/exchange.h"
#include "model/families/family.h"
#include "train/training_memory.h"

namespace shardlm {

std::vector<double> training_shares(const Rank& rank, const TrainingJob& job) {
  const int ranks = rank.communicator.size();
  if (!rank.may_move_work || ranks == 1) return rank.shares;
  const bool on_host = rank.device.is_host();
  TrainSettings settings = job.settings;
  // As the strategy decides it.
  const bool is_local = on_host && is_on_one_host(rank.communicator);
  settings.execution.overlap = settings.execution.overlap.value_or(!is_local);
  const ModelSpec spec = read_model_spec(job.model_folder);
  const FlatLayout layout(spec, settings.precision, settings.lora);

  // The rows have not been read yet, so this makes room for the longest that it can.
  std::vector<BytesFor> needs;
  for (int64_t length = choose_max_length(spec, settings.rows); length > 1; length /= 2) {
    needs.emplace_back([&, length](const std::vector<double>& shares) {
      const double largest_part =
          std::ranges::max(shares) / std::reduce(shares.begin(), shares.end());
      const TapePlan tape = plan_tape(spec, layout, settings, largest_part, length, on_host);
      return plan_training_memory({layout, settings, tape, shares, on_host},
                                  rank.communicator.rank())
          .total_bytes();
    });
  }
  return shares_within_memory(rank, needs);
}

}  // namespace shardlm
