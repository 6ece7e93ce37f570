// shardlm train: fine-tunes a model, and saves it as a Hugging Face folder or a PEFT adapter.
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/dry_run.h"
#include "cli/launch/signals.h"
#include "cli/model_folder.h"
#include "cli/output.h"
#include "cli/shared_output.h"
#include "cli/shell_word.h"
#include "cli/table.h"
#include "cli/train_flags.h"
#include "cli/train_notices.h"
#include "cli/train_output.h"
#include "cli/train_progress.h"
#include "cli/train_split.h"
#include "formats/json_file.h"
#include "text/chat_template.h"
#include "train/run_log.h"
#include "train/trainable.h"
#include "train/trainer.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

void print_notice(std::string_view text) {
  print_log(fmt::format("note: {}\n", text));
}

bool can_chat(const TrainingJob& job) {
  if (job.settings.rows.chat_template) return true;
  try {
    const ChatTemplate usable(job.model_folder);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::string describe_start(const RunSummary& run, const TrainSettings& settings, int ranks) {
  const std::string idle_rows = run.rows_without_targets > 0
                                    ? fmt::format(", {} with no targets", run.rows_without_targets)
                                    : "";
  return fmt::format(
      "Training {} parameters in {} with {} on {} rank{}\n"
      "{} rows ({} cut{}), {} tokens, {} targets; {} steps with a batch of {}{}",
      format_count(run.trained_parameters), name_of(settings.precision),
      name_of(settings.execution.strategy), ranks, ranks == 1 ? "" : "s", run.rows, run.cut_rows,
      idle_rows, run.tokens, run.targets, run.total_steps, settings.batches.batch_size,
      run.steps_done > 0 ? fmt::format("\nResuming after step {}", run.steps_done) : "");
}

std::string describe_end(const TrainingJob& job, const TrainingOutcome& outcome) {
  const std::string output = shell_word(job.output->string());
  if (!outcome.is_complete) {
    return fmt::format(
        "Stopped after step {}, with a checkpoint in {}. Continue it with --resume\n",
        outcome.steps_done, output);
  }
  const std::string model = job.settings.lora
                                ? fmt::format("{} --adapter {}", shell_word(job.model_name), output)
                                : output;
  return fmt::format("Saved the {}. Try: shardlm generate --model {} {}--prompt Hello\n",
                     job.settings.lora ? "adapter" : "model", model,
                     can_chat(job) ? "--chat " : "");
}

// A SIGTERM for a whole pipeline ends our reader too, and that must not cost the checkpoint.
void print_result(std::string_view text) {
  try {
    print_output(text);
  } catch (const OutputClosed&) {
    if (!is_termination_requested()) throw;
  }
}

class TrainCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"train", "Fine-tune a model",
            "shardlm train --data chats.jsonl --output out --ranks 3 --strategy fsdp"};
  }

  void add_flags(Flags& flags) override {
    add_model_flag(flags, model_);
    output_.add_to(flags);
    training_.add_speed_flags(flags);
    training_.add_strategy_flag(flags);
    training_.add_memory_flags(flags);
    training_.add_learning_flags(flags);
    flags.add_text({"--deepspeed", "FILE", "Take settings from a DeepSpeed configuration"},
                   deepspeed_);
    flags.add_switch("--dry-run", "Show the rows as they would be trained on, and stop", dry_run_);
    job.add_to(flags);
    job.add_profile_to(flags);
    flags.add_switch("--json", "Print each step's metrics as a line of JSON", json_);
  }

  bool saves_on_sigterm() const override { return true; }

  void run(Launcher& launcher) override {
    if (!training_.is_given("--data")) throw InputError("--data is missing: name a file of rows");
    if (!dry_run_) output_.check_flags();
    // The file may be a pipe, so the ranks are given its text and do not read it again.
    const std::string deepspeed_text = deepspeed_ ? read_text_file(*deepspeed_) : "";
    const int ranks = launcher.outside_ranks() ? *launcher.outside_ranks()
                                               : job.hosts.rank_count(job.cut.rank_count());
    std::vector<std::string> notices;
    const TrainingJob training = describe_job(deepspeed_text, ranks, notices);

    std::unique_ptr<FolderLock> lock;
    if (launcher.is_first_process()) {
      if (!dry_run_) lock = output_.claim(training.model_folder, training.settings, deepspeed_);
      std::ranges::for_each(notices, print_notice);
      std::ranges::for_each(training_notices(training.model_folder, training.settings.rows),
                            print_notice);
      if (dry_run_) print_dry_run(training.model_folder, training.settings, json_);
    }
    if (!dry_run_) launcher.run_job(*this, deepspeed_text);
  }

  std::string run_rank(const Rank& rank) override {
    // Until the first step there is nothing to save, and rank 0 lets a SIGTERM end the job.
    const bool is_first = rank.communicator.rank() == 0;
    if (!is_first) defer_termination();
    const int ranks = rank.communicator.size();
    std::vector<std::string> already_printed;
    const TrainingJob training = describe_job(rank.note, ranks, already_printed);
    check_shared_output(rank.communicator, *output_.folder);

    const bool shares_terminal = json_ && isatty(STDOUT_FILENO) != 0;
    TrainProgress progress(isatty(STDERR_FILENO) != 0 && !shares_terminal);
    const TrainingHooks hooks{
        .on_notice = [&](const std::string& text) { progress.print_line("note: " + text); },
        .on_start =
            [&](const RunSummary& run) {
              defer_termination();
              output_.clear();
              if (output_.resume && run.steps_done == 0) {
                print_notice("--resume: there is no checkpoint yet, so the run starts at step 1");
              }
              progress.print_line(describe_start(run, training.settings, ranks));
              progress.start(run.steps_done);
            },
        .on_step =
            [&](const StepReport& report) {
              if (json_) print_result(metrics_line(report));
              progress.show(report);
            },
        .should_stop = is_termination_requested};
    const TrainingOutcome outcome =
        train(training, rank.communicator, rank.device, training_shares(rank, training), hooks);

    progress.end_bar();
    if (is_first) (json_ ? print_log : print_result)(describe_end(training, outcome));
    return "";
  }

 private:
  TrainingJob describe_job(const std::string& deepspeed_text, int ranks,
                           std::vector<std::string>& notices) const {
    const fs::path folder = trainable_model_folder(model_);
    const ModelSpec spec = read_trainable_spec(folder);
    TrainSettings settings = training_.unchecked_settings_for(spec);
    if (deepspeed_) {
      notices =
          apply_deepspeed_config({*deepspeed_, deepspeed_text}, ranks, training_.given(), settings);
    }
    training_.check(settings, spec);
    return {folder, model_, settings, output_.folder, output_.resume};
  }

  std::string model_;
  TrainOutput output_;
  TrainFlags training_;
  std::optional<std::string> deepspeed_;
  bool dry_run_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> train_command() {
  return std::make_unique<TrainCommand>();
}

}  // namespace shardlm
