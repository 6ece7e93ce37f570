// shardlm train: fine-tunes a model, and saves it as a Hugging Face folder or a PEFT adapter.
#include <sys/ioctl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <string>
#include <system_error>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/train_flags.h"
#include "cli/train_summary.h"
#include "comm/exchange.h"
#include "formats/json/json_file.h"
#include "launch/failure.h"
#include "launch/output.h"
#include "launch/signals.h"
#include "measure/dry_run.h"
#include "runtime/output_folder.h"
#include "train/log/run_log.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds bar_interval = 100ms;
constexpr std::chrono::milliseconds line_interval = 5s;
constexpr int64_t widest_bar = 30;
constexpr int64_t narrowest_bar = 5;
constexpr double smoothing = 0.8;
constexpr std::string_view clear_line = "\r\x1b[K";

int64_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// A line that wrapped could not be drawn over.
std::string with_bar(const std::string& text, const StepReport& report) {
  const int64_t room = terminal_columns() - 1;
  // The text's length varies, and the bar's should not.
  const int64_t text_room = std::max<int64_t>(std::ssize(text), 62);
  const int64_t width = std::min(widest_bar, room - text_room - 3);
  if (width < narrowest_bar) return text.substr(0, room);
  const std::string filled(width * report.step / report.total_steps, '=');
  return fmt::format("[{:{}}] {}", filled, width, text);
}

// "45s", "12m05s" or "3h20m".
std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string describe_loss(double loss, const std::optional<PreferenceScores>& pairs) {
  if (!pairs) return fmt::format("loss {:.4f}", loss);
  return fmt::format("loss {:.4f}  accuracy {:.2f}", loss, pairs->accuracy);
}

// Shows a run on standard error: a bar on a terminal, and elsewhere a line now and then.
class TrainProgress {
 public:
  explicit TrainProgress(bool draws_bar) : draws_bar_(draws_bar) {}
  TrainProgress(const TrainProgress&) = delete;
  TrainProgress& operator=(const TrainProgress&) = delete;
  ~TrainProgress() { end_bar(); }

  // Starts the clock.
  void start(int64_t steps_done) {
    first_step_ = steps_done;
    start_ = Clock::now();
  }

  void show(const StepReport& report) {
    recent_tokens_ = smoothing * recent_tokens_ + static_cast<double>(report.tokens);
    recent_seconds_ = smoothing * recent_seconds_ + report.seconds;
    if (report.eval_loss) {
      print_line(fmt::format("{}  eval {}", describe(report),
                             describe_loss(*report.eval_loss, report.eval_preferences)));
      return;
    }
    if (Clock::now() < next_update_ && report.step < report.total_steps) return;
    next_update_ = Clock::now() + (draws_bar_ ? bar_interval : line_interval);
    if (draws_bar_) {
      print_log(fmt::format("{}{}", clear_line, with_bar(describe(report), report)));
      has_bar_ = true;
    } else {
      print_line(describe(report));
    }
  }

  // On a line of its own.
  void print_line(std::string_view text) {
    print_log(fmt::format("{}{}\n", has_bar_ ? clear_line : "", text));
    has_bar_ = false;
  }

  void end_bar() {
    if (has_bar_) print_log("\n");
    has_bar_ = false;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string describe(const StepReport& report) const {
    // By the wall's clock, so that evaluation and saving count.
    const double elapsed_s = std::chrono::duration<double>(Clock::now() - start_).count();
    const auto steps_left = static_cast<double>(report.total_steps - report.step);
    const double left_s = elapsed_s * steps_left / static_cast<double>(report.step - first_step_);
    const std::string time =
        steps_left > 0 ? format_duration(left_s) + " left" : "took " + format_duration(elapsed_s);
    return fmt::format("step {}/{}  {}  {:.0f} tokens/s  {}", report.step, report.total_steps,
                       describe_loss(report.loss, report.preferences),
                       recent_tokens_ / recent_seconds_, time);
  }

  bool draws_bar_;
  bool has_bar_ = false;
  int64_t first_step_ = 0;
  Clock::time_point start_;
  Clock::time_point next_update_;
  // Sums in which older steps count less and less.
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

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
    const int ranks_signal = std::stoi(launcher.run_job(*this, deepspeed_text));
    // A supervisor passes any signal on as SIGTERM, so only it knows which it was.
    const bool knows_better = !launcher.outside_ranks() && is_termination_requested();
    const int exit_code = exit_code_after(knows_better ? termination_signal() : ranks_signal);
    if (exit_code != 0) throw Failure(exit_code, "");
  }

  // Returns the number of the signal that stopped the run, or 0.
  std::string run_rank(const Rank& rank) override {
    treat_interrupts_as_termination();
    // Until the first step there is nothing to save, and rank 0 lets a signal end the job.
    const bool is_first = rank.is_first();
    if (!is_first) defer_termination();
    const int ranks = rank.communicator.size();
    std::vector<std::string> already_printed;
    const TrainingJob training = find_job(rank.note, ranks, already_printed);

    const bool chats = is_first && can_chat(training);
    bool has_reader = true;
    const bool shares_terminal = json_ && isatty(STDOUT_FILENO) != 0;
    TrainProgress progress(isatty(STDERR_FILENO) != 0 && !shares_terminal);
    const TrainingHooks hooks{
        .on_notice = [&](const std::string& text) { progress.print_line("note: " + text); },
        .on_start =
            [&](const RunSummary& run) {
              defer_termination();
              if (training.resume && run.steps_done == 0) {
                rank.console.note(
                    "--resume: there is no checkpoint yet, so the run starts at step 1");
              }
              progress.print_line(describe_start(run, training.settings, ranks));
              progress.start(run.steps_done);
            },
        .on_step =
            [&](const StepReport& report) {
              if (json_) has_reader = print_result(metrics_line(report));
              progress.show(report);
            },
        .should_stop = [&] { return is_termination_requested() || !has_reader; }};
    const TrainingOutcome outcome = run_training(rank, training, hooks);

    progress.end_bar();
    // Before printing, for which the other ranks must not wait under a deadline.
    const int signal = std::ranges::max(all_gather_values(rank.communicator, termination_signal()));
    if (is_first && json_) print_log(describe_end(training, outcome, chats));
    if (is_first && !json_) has_reader = print_result(describe_end(training, outcome, chats));
    return std::to_string(signal == 0 && !has_reader ? SIGPIPE : signal);
  }

 private:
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
