// A whole model is DPO's reference only until its first update, so all that a run will need of it
// is found beforehand. A disposable file spares a resumed run that work.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>

#include "train/batch_runner.h"

namespace shardlm {

struct UpcomingBatches {
  Corpus& data;
  BatchRunner& runner;
  Range steps;
};

struct StartModel {
  const ModelSpec& spec;
  const ParameterSource& parameters;
  WeightFormat precision;
  // Collective. It is called only if some loss is missing.
  std::function<void()> load;
};

// Collective. `notify` is told how it is going, on rank 0.
void find_start_losses(Strategy& strategy, std::span<const UpcomingBatches> work,
                       const StartModel& model, const std::optional<std::filesystem::path>& output,
                       const Notify& notify);

}  // namespace shardlm
