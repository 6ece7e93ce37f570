// A training run from start to end: data, updates, evaluation, checkpoints and the export.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/progress.h"
#include "comm/communicator.h"
#include "device/cpu/cpu_device.h"
#include "device/device.h"
#include "text/text_files.h"
#include "train/run_history.h"
#include "train/settings.h"
#include "train/step_report.h"

namespace shardlm {

struct TrainingJob {
  std::filesystem::path model_folder;
  // What the user called it: a hub id, or a folder.
  std::string model_name;
  TrainSettings settings;
  // An existing folder. Unset: nothing is saved, as for timing.
  std::optional<std::filesystem::path> output;
  // Continues from the output's checkpoint, or from the start if it has none yet.
  bool resume = false;
  // Replaces the output's earlier run, each part of it once this run has such a part of its own.
  bool overwrite = false;
  // Those of this process that check the data.
  CpuSettings checking_threads{};
  // For a run that may pass through several jobs: the name of the output's checkpoint before the
  // first, which is empty if it had none. A later one is the run's own, and is always resumed.
  std::optional<std::string> checkpoint_before_run;

  TextFiles text() const {
    return find_text_files(model_folder, settings.rows.adapter_folder, settings.rows.chat_template);
  }
};

struct RunSummary {
  int64_t rows = 0;
  int64_t cut_rows = 0;
  int64_t rows_without_targets = 0;
  // In one epoch.
  int64_t tokens = 0;
  int64_t targets = 0;
  // Each is two of the rows.
  bool has_pairs = false;
  int64_t eval_rows = 0;
  // In steps. 0: only at the end.
  int64_t eval_every = 0;
  int64_t trained_parameters = 0;
  // Not 0 after a resume.
  int64_t steps_done = 0;
  int64_t total_steps = 0;
};

// All are called on rank 0 alone, except should_stop.
struct TrainingHooks {
  std::function<void(const std::string&)> on_notice;
  std::function<void(const RunSummary&)> on_start;
  std::function<void(const StepReport&)> on_step;
  // Asked on every rank after each update. If any says yes, all save and return.
  std::function<bool()> should_stop;
  std::function<void()> on_save;
  // Asked after a checkpoint that the run would go on from. If it says yes, all return at once.
  std::function<bool()> should_pause;
  // What it returns is kept only while the weights load.
  std::function<OnProgress()> show_loading;
};

struct TrainingOutcome {
  int64_t steps_done = 0;
  // False if the run was stopped or paused from outside. It has a checkpoint either way.
  bool is_complete = false;
  // Only then may it lack an export.
  bool is_paused = false;
  RunHistory history;
};

// Collective. `shares` has each rank's part of the work. Bad data, or too little memory or disk,
// throws an InputError on every rank before the first update. A later error that leaves the state
// whole is thrown once that is saved.
TrainingOutcome train(const TrainingJob& job, Communicator& communicator, Device& device,
                      const std::vector<double>& shares, const TrainingHooks& hooks);

}  // namespace shardlm
