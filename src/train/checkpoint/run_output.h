// A run's output folder, as all its ranks use it together: where the run resumes, and what is
// saved, exported and deleted on each occasion. Unless stated, every rank makes each call.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/export/export.h"
#include "model/parameters/overlay.h"
#include "train/checkpoint/checkpoint.h"
#include "train/checkpoint/run_identity.h"
#include "train/log/run_log.h"
#include "train/sharding/strategy.h"
#include "train/trainer.h"

namespace shardlm {

// Why a run saves. After the first two it goes on.
enum class Occasion { steps, clock, error, stop, completion };

class RunOutput {
 public:
  // Reads all that the export needs of the base model, whose files may then move or change.
  RunOutput(const TrainingJob& job, Strategy& strategy, const ModelSpec& spec,
            const ParameterSource& base);

  // Returns the checkpoint to resume from, if any, and adds a notice for each changed setting.
  // `history` goes on from its own. Throws InputError if that is damaged or another run's, or if
  // the saves will not fit.
  std::unique_ptr<SavedCheckpoint> open(RunIdentity identity, const Corpus& data,
                                        int64_t total_steps, std::span<const StateSlice> own_state,
                                        RunHistory& history, std::vector<std::string>& notices);

  // These three are for the main worker alone.
  void start();
  void record(const StepReport& report);
  // What a save by the clock writes.
  int64_t interim_bytes() const;

  // Neither by this run, nor by one that it replaces. It does not communicate.
  bool has_nothing_saved() const { return state_.steps_done == 0 && !replaces_run_; }
  // Nor does this.
  bool has_saved(int64_t steps_done) const { return state_.steps_done == steps_done; }

  // Only for a state that is known to work, as it replaces the last. A run that keeps its best
  // step must save each new one, and exports no other after the first.
  void save(int64_t steps_done, const RunHistory& history, std::span<const StateSlice> own_state,
            Occasion occasion);

  // For a run that has diverged. If it was resumed with new settings only a few steps ago, the
  // checkpoint that it started from is the current one again.
  void take_back_new_settings(int64_t steps_done);

 private:
  struct Origin {
    std::filesystem::path folder;
    int64_t steps_done = 0;
  };

  bool has_own_checkpoint();
  void finish_earlier_jobs_save();
  std::optional<Origin> find_spared_origin(const RunState& latest) const;
  std::unique_ptr<SavedCheckpoint> find_resume_point(const Corpus& data, bool follows_own_save,
                                                     std::vector<std::string>& notices);
  void check_room(std::span<const StateSlice> own_state);
  bool is_on_probation(int64_t steps_done) const;
  void save_checkpoint(const RunState& state, std::span<const StateSlice> own_state,
                       bool spares_origin);
  void export_checkpoint();
  std::string describe_run() const;

  const TrainingJob& job_;
  const std::filesystem::path& folder_;
  Strategy& strategy_;
  int64_t total_steps_ = 0;
  // As it was last saved, or loaded.
  RunState state_;
  // The rest matter on the main worker alone.
  PreparedExport export_;
  // Of the fixed parameters, which no checkpoint has.
  RowReaders fixed_values_;
  int64_t checkpoint_bytes_ = 0;
  // The folder has no finished model, so the export may follow the run.
  bool exports_meanwhile_ = false;
  // By this process.
  std::optional<int64_t> exported_step_;
  bool replaces_run_ = false;
  // The checkpoint of other settings that the run resumed from.
  std::optional<Origin> origin_;
  std::unique_ptr<RunLog> log_;
};

}  // namespace shardlm
