// Takes what a user asks of a training run to a checked job, and runs that on the ranks.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/model.h"
#include "train/deepspeed/config.h"
#include "train/trainer.h"

namespace shardlm {

struct TrainingRequest {
  // Unset: the adapter's base, or else the default model.
  std::optional<std::string> model;
  // Its precision and its adapter follow from the members below.
  TrainSettings settings;
  // Unset: the model's default format.
  std::optional<WeightFormat> precision;
  // Of an adapter's base. Unset: as stored.
  std::optional<WeightFormat> weights;
  // Unset: as config.json says.
  std::optional<double> router_aux_loss_coef;
  std::optional<int64_t> lora_rank;
  // Unset: twice the rank.
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;
  std::vector<std::string> lora_saved_modules;
  // One to go on training, in place of a new one.
  std::optional<std::string> adapter;
  std::optional<std::filesystem::path> output;
  bool resume = false;
  bool overwrite = false;
  // The flags that were given, none of which may be without effect.
  FlagNames given;

  using Change = std::function<void(TrainSettings&)>;

  // Throws InputError unless there is an output, and only one way to treat what it holds.
  void check_output() const;

  // As `change` leaves them. Throws InputError if they contradict each other or the model.
  TrainSettings settings_for(const std::filesystem::path& folder, const Change& change = {}) const;

  // Downloads what is missing, but no weights for a model that we cannot read.
  TrainingJob find_job(const Console& console, const Change& change = {},
                       ModelFiles files = ModelFiles::all) const;
};

// Tells what a user should know before the job starts, though it does not stop it.
void note_training_caveats(const TrainingJob& job, const Console& console);

// Unbound threads for a part of the cores that this process may use: all, or one in `parts`.
CpuSettings threads_on_own_cores(std::optional<int> threads, int parts = 1);

// Collective. If the job has an output, rank 0's host must hold it, from claim_output().
TrainingOutcome run_training(const Rank& rank, const TrainingJob& job, const TrainingHooks& hooks);

}  // namespace shardlm
