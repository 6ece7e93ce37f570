// shardlm train: fine-tunes a model, and saves it as a Hugging Face folder or a PEFT adapter.
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <csignal>
#include <string>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/train_flags.h"
#include "cli/train_progress.h"
#include "cli/train_summary.h"
#include "comm/exchange.h"
#include "formats/json/json_file.h"
#include "launch/failure.h"
#include "launch/output.h"
#include "launch/recovery/rank_link.h"
#include "launch/signals.h"
#include "launch/terminal.h"
#include "measure/dry_run.h"
#include "runtime/output_folder.h"
#include "train/checkpoint/checkpoint.h"
#include "train/log/run_log.h"

namespace shardlm {
namespace {

DryRunStyle dry_run_style(bool json) {
  if (json) return DryRunStyle::json;
  return is_output_colored() ? DryRunStyle::colored : DryRunStyle::plain;
}

// False if the reader has gone. A signal for a whole pipeline or terminal takes it along.
bool print_result(std::string_view text) {
  try {
    print_output(text);
    return true;
  } catch (const OutputClosed&) {
    return false;
  } catch (const std::system_error& error) {
    const bool has_hung_up = error.code() == std::errc::io_error;
    if (!has_hung_up) throw;
    return false;
  }
}

// A scheduler takes any other code than 0 for a failure. A script must not go on after Ctrl-C.
int exit_code_after(int signal) {
  return signal == 0 || signal == SIGTERM ? 0 : exit_code_of_signal(signal);
}

// Prints --json. A job that repeats the steps since a checkpoint leaves out those that are printed.
class StepLines {
 public:
  // `link` may be null.
  explicit StepLines(const RankLink* link) : link_(link) {
    if (link != nullptr) printed_step_ = std::stoll(link->recall(key).value_or("0"));
  }

  // False if the reader has gone.
  bool print(const StepReport& report) const {
    if (report.step <= printed_step_) return true;
    if (!print_result(metrics_line(report))) return false;
    if (link_ != nullptr) link_->remember(key, std::to_string(report.step));
    return true;
  }

 private:
  static constexpr const char* key = "printed step";

  const RankLink* link_;
  int64_t printed_step_ = 0;
};

class TrainCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"train", "Fine-tune a model",
            "shardlm train --data chats.jsonl --output out --ranks 3 --strategy fsdp"};
  }

  void add_flags(Flags& flags) override {
    add_model_flag(flags, training_.model);
    flags.add({"--output", "DIR", "The folder for the result, the checkpoint and the metrics"},
              path_setter(training_.output));
    flags.add_switch("--resume", "Continue from the checkpoint in --output", training_.resume);
    flags.add_switch("--overwrite", "Replace an earlier run in --output", training_.overwrite);
    training_.add_speed_flags(flags);
    training_.add_strategy_flag(flags);
    training_.add_memory_flags(flags);
    training_.add_learning_flags(flags);
    flags.add_text({"--deepspeed", "FILE", "Take settings from a DeepSpeed configuration"},
                   deepspeed_);
    flags.add_switch("--dry-run", "Show the rows as they would be trained on, and stop", dry_run_);
    job.add_to(flags);
    job.add_min_ranks_to(flags);
    job.add_profile_to(flags);
    flags.add_switch("--json", "Print each step's metrics as a line of JSON", json_);
  }

  bool saves_on_sigterm() const override { return true; }

  void run(Launcher& launcher) override {
    if (!training_.given.contains("--data"))
      throw InputError("--data is missing: name a file of rows");
    if (!dry_run_) training_.check_output();
    // The file may be a pipe, so the ranks are given its text and do not read it again.
    const std::string deepspeed_text = deepspeed_ ? read_text_file(*deepspeed_) : "";
    const int ranks = launcher.outside_ranks() ? *launcher.outside_ranks()
                                               : job.hosts.rank_count(job.cut.rank_count());
    std::vector<std::string> notices;
    TrainingJob training = find_job(deepspeed_text, ranks, notices);
    if (dry_run_) training.checking_threads = threads_on_own_cores(job.threads);

    std::unique_ptr<FolderLock> lock;
    if (launcher.is_first_process()) {
      if (!dry_run_) lock = claim_output(training, console(), deepspeed_);
      std::ranges::for_each(notices, console().on_notice());
      note_training_caveats(training, console());
      if (dry_run_) write_dry_run(training, dry_run_style(json_), print_output, console());
    }
    if (dry_run_) return;
    treat_interrupts_as_termination();
    // The flags say what to do with the checkpoint that is there now, and with no later one.
    const std::string checkpoint =
        recovers(launcher) ? current_checkpoint_name(*training.output) : "";
    const std::vector<std::string> result =
        split_fields(launcher.run_job(*this, join_fields({checkpoint, deepspeed_text})));
    int ranks_signal = std::stoi(result.at(0));
    if (!print_closing_words(result.at(1)) && ranks_signal == 0) ranks_signal = SIGPIPE;
    // A supervisor passes any signal on as SIGTERM, so only it knows which it was.
    const bool knows_better = !launcher.outside_ranks() && is_termination_requested();
    const int exit_code = exit_code_after(knows_better ? termination_signal() : ranks_signal);
    if (exit_code != 0) throw Failure(exit_code, "");
  }

  // Returns the number of the signal that stopped the run, or 0, and any words left to print.
  std::string run_rank(const Rank& rank) override {
    treat_interrupts_as_termination();
    // Until the first step there is nothing to save, and rank 0 lets a signal end the job.
    const bool is_first = rank.is_first();
    if (!is_first) defer_termination();
    const int ranks = rank.communicator.size();
    std::vector<std::string> already_printed;
    const std::vector<std::string> note = split_fields(rank.note);
    // A DeepSpeed file's batch may follow the ranks, and must not shrink with them.
    TrainingJob training =
        find_job(note.at(1), link != nullptr ? link->history().full_ranks : ranks, already_printed);
    if (link != nullptr) training.checkpoint_before_run = note.at(0);
    const bool follows_loss = link != nullptr && link->history().was_ready;

    const bool chats = is_first && can_chat(training);
    bool has_reader = true;
    const bool shares_terminal = json_ && isatty(STDOUT_FILENO) != 0;
    TrainProgress progress(isatty(STDERR_FILENO) != 0 && !is_dumb_terminal() && !shares_terminal);
    const StepLines lines(link);
    TrainingHooks hooks{
        .on_notice = [&](const std::string& text) { progress.print_line("note: " + text); },
        .on_start =
            [&](const RunSummary& run) {
              defer_termination();
              if (link != nullptr) link->report_ready();
              if ((training.resume || follows_loss) && run.steps_done == 0) {
                rank.console.note("{}there is no checkpoint yet, so the run starts at step 1",
                                  follows_loss ? "" : "--resume: ");
              }
              progress.print_line(describe_start(run, training.settings, ranks));
              progress.start(run.steps_done);
            },
        .on_step =
            [&](const StepReport& report) {
              if (json_) has_reader = lines.print(report);
              progress.show(report);
            },
        .should_stop = [&] { return is_termination_requested() || !has_reader; }};
    if (link != nullptr) {
      hooks.on_save = [this] { link->report_progress(); };
      hooks.should_pause = [this] { return link->is_regroup_wanted(); };
    }
    const TrainingOutcome outcome = run_training(rank, training, hooks);

    progress.clear_bar();
    // Before printing, for which the other ranks must not wait under a deadline.
    const int signal = std::ranges::max(all_gather_values(rank.communicator, termination_signal()));
    if (!is_first) return "";
    std::string words = describe_end(training, outcome, chats);
    if (link == nullptr) {
      has_reader = print_closing_words(std::exchange(words, "")) && has_reader;
    } else if (!outcome.is_complete && has_reader) {
      // Only the supervisor knows whether the user signalled, and so whether this job is the last.
      link->request_next_job();
    }
    return join_fields({std::to_string(signal == 0 && !has_reader ? SIGPIPE : signal), words});
  }

 private:
  // False if the reader has gone.
  bool print_closing_words(std::string_view words) const {
    if (json_) print_log(words);
    return json_ || print_result(words);
  }

  TrainingJob find_job(const std::string& deepspeed_text, int ranks,
                       std::vector<std::string>& notices) const {
    return training_.find_job(console(), [&](TrainSettings& settings) {
      if (!deepspeed_) return;
      notices =
          apply_deepspeed_config({*deepspeed_, deepspeed_text}, ranks, training_.given, settings);
    });
  }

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
