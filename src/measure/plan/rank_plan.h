// `plan`: what each rank would hold for inference or training, from the config alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "measure/plan/speed_plan.h"
#include "runtime/rank.h"
#include "train/settings.h"

namespace shardlm {

// Ranks that are not started. What it describes is a table, or a line of JSON.
class RankPlan {
 public:
  // Throws InputError for a cut that only running ranks could settle.
  RankPlan(const CutSettings& cut, DeviceKind device);

  std::string describe_inference(const ModelSpec& spec, WeightFormat format, int64_t batch_size,
                                 std::optional<int64_t> max_context,
                                 const std::optional<EstimateSettings>& estimate, bool json) const;

  // Every row is taken to be as long as it may be.
  std::string describe_training(const ModelSpec& spec, TrainSettings settings, bool json) const;

 private:
  Json plan_rank(const ModelSpec& spec, WeightFormat format, int rank,
                 const KvDemand& demand) const;

  CutSettings cut_;
  bool on_host_;
  std::vector<double> shares_;
};

}  // namespace shardlm
