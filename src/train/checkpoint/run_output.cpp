#include "train/checkpoint/run_output.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "base/error.h"
#include "formats/files/durable_file.h"
#include "formats/json/json_file.h"
#include "train/checkpoint/checkpoint_shards.h"
#include "train/checkpoint/disk_room.h"
#include "train/log/run_log.h"
#include "train/sharding/flat_values.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// Weights that a bad setting has ruined may stay finite for some steps yet.
constexpr int64_t probation_steps = 50;

// In both logs. A run that is meant to be stopped may name any number of steps, hence the cap.
constexpr int64_t step_log_bytes = 640;
constexpr int64_t most_log_bytes = mebibyte;

// Under --overwrite, the earlier run stays whole until the new one has a checkpoint. Meanwhile the
// folder has parts of both, and this mark says which run is the new one.
fs::path mark_in(const fs::path& output) {
  return checkpoints_in(output) / "replaced-by.txt";
}

fs::path earlier_metrics_in(const fs::path& output) {
  return checkpoints_in(output) / "replaced-metrics.jsonl";
}

// `successor` describes the new run.
void set_run_aside(const fs::path& output, std::string_view successor) {
  create_folder_durably(checkpoints_in(output));
  write_durably(mark_in(output), successor);
  // After an attempt that saved nothing, the metrics worth keeping are aside already.
  if (exists(output / metrics_name) && !exists(earlier_metrics_in(output))) {
    rename_durably(output / metrics_name, earlier_metrics_in(output));
  }
}

bool is_set_aside_for(const fs::path& output, std::string_view successor) {
  return exists(mark_in(output)) && read_text_file(mark_in(output)) == successor;
}

// These two end that state, and do nothing outside it: for the earlier run, or for the new one.
void bring_run_back(const fs::path& output) {
  if (exists(earlier_metrics_in(output))) {
    rename_durably(earlier_metrics_in(output), output / metrics_name);
  }
  fs::remove(mark_in(output));
}

void forget_run_set_aside(const fs::path& output) {
  fs::remove(earlier_metrics_in(output));
  fs::remove(mark_in(output));
}

RowReader copy_of(const ParameterSource& source, const Parameter& parameter) {
  const auto values = std::make_shared<const std::vector<float>>(
      reader_of(source, parameter)({0, std::max(parameter.rows, parameter.fused_rows)}));
  return [values, columns = parameter.columns](Range rows) {
    return std::vector(values->begin() + (rows.begin * columns),
                       values->begin() + (rows.end * columns));
  };
}

}  // namespace

RunOutput::RunOutput(const TrainingJob& job, Strategy& strategy, const ModelSpec& spec,
                     const ParameterSource& base)
    : job_(job), folder_(*job.output), strategy_(strategy), replaces_run_(job.overwrite) {
  on_main_worker(strategy_, [&] {
    const TrainSettings& settings = job.settings;
    const ExportSettings target = export_settings_for(job.text(), job.model_name, folder_);
    export_ = settings.lora
                  ? prepare_adapter_export(target, spec, *settings.lora)
                  : prepare_model_export(target, spec, activation_dtype(settings.precision));
    for (const SavedTensor& tensor : export_.tensors) {
      for (const Parameter& part : tensor.parts) {
        if (part.is_fixed) fixed_values_.emplace(part.name, copy_of(base, part));
      }
    }
  });
}

std::unique_ptr<SavedCheckpoint> RunOutput::open(RunIdentity identity, const Corpus& data,
                                                 int64_t total_steps,
                                                 std::span<const StateSlice> own_state,
                                                 RunHistory& history,
                                                 std::vector<std::string>& notices) {
  state_.identity = std::move(identity);
  total_steps_ = total_steps;
  const bool follows_own_save = has_own_checkpoint();
  if (follows_own_save) on_main_worker(strategy_, [&] { finish_earlier_jobs_save(); });
  std::unique_ptr<SavedCheckpoint> checkpoint =
      job_.resume || follows_own_save ? find_resume_point(data, follows_own_save, notices)
                                      : nullptr;
  bool has_export = holds_export(folder_);
  strategy_.broadcast(std::as_writable_bytes(std::span(&has_export, 1)));
  exports_meanwhile_ = !has_export || (checkpoint && checkpoint->state().has_interim_export);
  strategy_.agree([&] {
    if (checkpoint)
      history.resume(checkpoint->state().history, state_.steps_done, has_export, notices);
  });
  state_.history = history;
  check_room(own_state);
  return checkpoint;
}

bool RunOutput::has_own_checkpoint() {
  if (!job_.checkpoint_before_run) return false;
  bool has_one = false;
  on_main_worker(strategy_, [&] {
    has_one = current_checkpoint_name(folder_) != *job_.checkpoint_before_run;
  });
  strategy_.broadcast(std::as_writable_bytes(std::span(&has_one, 1)));
  return has_one;
}

// That job may have been lost just after its commit.
void RunOutput::finish_earlier_jobs_save() {
  if (const auto own = find_checkpoint(folder_)) origin_ = find_spared_origin(own->state());
  remove_older_checkpoints(folder_, origin_ ? origin_->folder : "");
  forget_run_set_aside(folder_);
}

// As the run's first job knew it. Its later checkpoints already have the new settings.
std::optional<RunOutput::Origin> RunOutput::find_spared_origin(const RunState& latest) const {
  const std::string& name = *job_.checkpoint_before_run;
  const bool was_resumed =
      job_.resume && !name.empty() && !is_set_aside_for(folder_, describe_run());
  if (!was_resumed || latest.steps_done == total_steps_) return std::nullopt;
  const auto first = find_spared_checkpoint(checkpoints_in(folder_) / name);
  if (!first || first->state().identity == state_.identity ||
      latest.history.kept_step() > first->state().steps_done) {
    return std::nullopt;
  }
  return Origin{first->folder(), first->state().steps_done};
}

std::unique_ptr<SavedCheckpoint> RunOutput::find_resume_point(const Corpus& data,
                                                              bool follows_own_save,
                                                              std::vector<std::string>& notices) {
  std::unique_ptr<SavedCheckpoint> checkpoint;
  strategy_.agree([&] {
    replaces_run_ = !follows_own_save && is_set_aside_for(folder_, describe_run());
    if (!replaces_run_) checkpoint = find_checkpoint(folder_);
  });
  const int64_t own_steps = checkpoint ? checkpoint->state().steps_done : 0;
  state_.steps_done = own_steps;
  strategy_.broadcast(std::as_writable_bytes(std::span(&state_.steps_done, 1)));
  strategy_.agree([&] {
    if (own_steps != state_.steps_done) {
      throw InputError(
          "{}: ranks 0 and {} see different checkpoints. It must be on a file system "
          "that all hosts share",
          folder_.string(), strategy_.rank());
    }
    if (!checkpoint) return;
    const std::vector<std::string> changes =
        compare_runs(checkpoint->state().identity, state_.identity, data);
    notices.insert(notices.end(), changes.begin(), changes.end());
    if (!changes.empty()) origin_ = {checkpoint->folder(), own_steps};
    if (has_first_reading(checkpoint->state().identity) && !job_.settings.steps &&
        !changes.empty()) {
      // Its epochs may have been longer, by rows without targets or by more tokens.
      total_steps_ = std::max(total_steps_, own_steps);
    }
    if (own_steps > total_steps_) {
      throw InputError(
          "--resume: the checkpoint is at step {}, past this run's {} steps. --steps "
          "and --epochs count across resumes",
          own_steps, total_steps_);
    }
    checkpoint->verify(strategy_.rank(), strategy_.world_size());
  });
  return checkpoint;
}

void RunOutput::check_room(std::span<const StateSlice> own_state) {
  const int64_t steps_left = total_steps_ - state_.steps_done;
  const int64_t own_bytes = steps_left > 0 ? shard_bytes(own_state) : 0;
  const std::vector<int64_t> shards = gather_values<int64_t>(strategy_, {&own_bytes, 1});
  checkpoint_bytes_ = std::reduce(shards.begin(), shards.end());
  strategy_.agree([&] {
    check_file_size_limit(checkpoints_in(folder_) / shard_name(strategy_.rank()), own_bytes);
    if (!strategy_.is_main_worker()) return;
    check_file_size_limit(folder_, std::min(export_.size_bytes(), export_.max_file_bytes));
    const TrainSettings& settings = job_.settings;
    DiskDemand demand{
        .checkpoint_bytes = checkpoint_bytes_,
        .export_bytes = export_.size_bytes(),
        .old_checkpoint_bytes = steps_left > 0 ? checkpoint_bytes_in(folder_) : 0,
        .old_export_bytes = export_bytes_in(folder_),
        .log_bytes = std::min(steps_left * step_log_bytes, most_log_bytes),
        .saves_meanwhile = steps_left > 1 && (settings.saves_by_clock || settings.save_every > 0),
        .exports_meanwhile = exports_meanwhile_ && settings.saves_by_clock,
        .keeps_best = steps_left > 1 && settings.keeps_best};
    // What a killed save left is of no use, and may be all that stands in the way.
    if (!has_disk_room(folder_, demand)) {
      discard_unfinished_checkpoints(folder_);
      if (steps_left > 0) demand.old_checkpoint_bytes = checkpoint_bytes_in(folder_);
    }
    check_disk_room(folder_, demand);
    demand.old_checkpoint_bytes = 0;
    if (!has_disk_room(folder_, demand)) origin_.reset();
  });
}

void RunOutput::start() {
  if (replaces_run_) return;
  bring_run_back(folder_);
  log_ = open_run_log(folder_, state_.steps_done);
  // The last process may have been killed between that checkpoint and its export.
  if (state_.history.kept_step() == state_.steps_done) export_checkpoint();
}

void RunOutput::record(const StepReport& report) {
  if (!log_) {
    set_run_aside(folder_, describe_run());
    log_ = open_run_log(folder_, 0);
  }
  log_->append(report);
}

int64_t RunOutput::interim_bytes() const {
  return checkpoint_bytes_ + (exports_meanwhile_ ? export_.size_bytes() : 0);
}

void RunOutput::save(int64_t steps_done, const RunHistory& history,
                     std::span<const StateSlice> own_state, Occasion occasion) {
  const bool is_final = occasion >= Occasion::stop;
  const bool is_best = history.kept_step() == steps_done;
  // There is no going back behind the best step's export.
  const bool spares_origin = occasion <= Occasion::clock && !is_best && is_on_probation(steps_done);
  if (steps_done != state_.steps_done) {
    RunState state = state_;
    state.steps_done = steps_done;
    state.history = history;
    state.has_interim_export = is_final ? occasion == Occasion::stop : exports_meanwhile_;
    save_checkpoint(state, own_state, spares_origin);
    state_ = std::move(state);
  }
  on_main_worker(strategy_, [&] {
    const bool follows = exports_meanwhile_ && occasion != Occasion::steps && !spares_origin;
    if (history.kept_step() ? is_best : is_final || follows) export_checkpoint();
  });
}

// From the checkpoint, so that no rank has to gather the model.
void RunOutput::export_checkpoint() {
  if (exported_step_ == state_.steps_done) return;
  const std::unique_ptr<SavedCheckpoint> checkpoint = find_checkpoint(folder_);
  invariant(checkpoint != nullptr, "a run that has saved has a checkpoint");
  write_export(export_, *overlay(saved_values(*checkpoint, weights_kind), fixed_values_));
  exported_step_ = state_.steps_done;
}

void RunOutput::save_checkpoint(const RunState& state, std::span<const StateSlice> own_state,
                                bool spares_origin) {
  UnfinishedSave save;
  on_main_worker(strategy_, [&] {
    if (log_) log_->sync();
    save = begin_checkpoint(folder_, state.steps_done);
  });
  strategy_.broadcast(std::as_writable_bytes(std::span(&save, 1)));
  uint64_t checksum = 0;
  try {
    strategy_.agree([&] {
      checksum =
          write_checkpoint_shard(folder_, save, strategy_.rank(), strategy_.queue(), own_state);
    });
  } catch (const std::runtime_error&) {
    // Every rank does it, since the first to report the error ends the others.
    abandon_checkpoint(folder_, save);
    throw;
  }
  const std::vector<uint64_t> checksums = gather_values<uint64_t>(strategy_, {&checksum, 1});
  on_main_worker(strategy_, [&] {
    commit_checkpoint(folder_, save, state, checksums, spares_origin ? origin_->folder : "");
    if (!spares_origin) origin_.reset();
    forget_run_set_aside(folder_);
  });
}

bool RunOutput::is_on_probation(int64_t steps_done) const {
  return origin_ && steps_done - origin_->steps_done <= probation_steps;
}

void RunOutput::take_back_new_settings(int64_t steps_done) {
  on_main_worker(strategy_, [&] {
    if (is_on_probation(steps_done)) remove_checkpoints_after(folder_, origin_->folder);
  });
}

std::string RunOutput::describe_run() const {
  std::string text = fmt::format("--steps {}\n", total_steps_);
  for (const auto& [flag, value] : state_.identity) {
    text += fmt::format("{} {}\n", flag, value);
  }
  return text;
}

}  // namespace shardlm
