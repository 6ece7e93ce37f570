// shardlm scaling: times one training job for each strategy and rank count, as one report.
#include <malloc.h>

#include <fmt/format.h>
#include <algorithm>
#include <fstream>
#include <ranges>
#include <set>
#include <utility>

#include "base/error.h"
#include "cli/advice.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/train_flags.h"
#include "comm/exchange.h"
#include "launch/failure.h"
#include "launch/output.h"
#include "measure/scaling/figures.h"
#include "measure/scaling/finding.h"
#include "measure/scaling/study_folder.h"
#include "measure/scaling/timed_job.h"
#include "runtime/host_cpus.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

constexpr int64_t default_row_length = 256;

std::set<StrategyKind> parse_strategies(std::string_view text) {
  std::vector<std::string> names(all_strategies.size());
  std::ranges::transform(all_strategies, names.begin(),
                         [](StrategyKind kind) { return name_of(kind); });
  std::set<StrategyKind> strategies;
  for (std::string_view item : split_at_commas(text)) {
    if (item.starts_with(' ')) item.remove_prefix(1);
    strategies.insert(all_strategies.at(parse_choice(item, names)));
  }
  return strategies;
}

ScalingResults with_cells(ScalingResults results, std::vector<Cell> cells) {
  results.cells = std::move(cells);
  return results;
}

// For cells that share their processes, so that one's memory is not counted as the next one's.
void forget_peak_memory() {
  malloc_trim(0);
  if (std::ofstream("/proc/self/clear_refs") << "5" << std::flush) return;
  print_log("note: this system keeps a process's peak memory, so give each job one strategy\n");
}

// The exception being handled, if every rank has it and so all can go on to the next cell.
Failure agreed_failure(const Communicator& communicator) {
  try {
    throw;
  } catch (const AgreedInputError&) {
    return current_failure();
  } catch (const AgreedFailure&) {
    return current_failure();
  } catch (...) {
    if (communicator.size() > 1) throw;
    return current_failure();
  }
}

// What a sweep and its jobs tell each other: a number on the first line, and then cells.
struct SweepMessage {
  int number = 0;
  ScalingResults results;

  static SweepMessage parse(const std::string& text) {
    return {std::stoi(text), load_results(text.substr(text.find('\n')), "a job's cells")};
  }
  std::string text() const { return fmt::format("{}\n{}", number, store_results(results)); }
};

// Stores cells as they come. A study that is to be replaced stays until one of them is measured.
struct Recorder {
  std::filesystem::path folder;
  ScalingResults own;
  bool must_replace = false;

  void add(std::vector<Cell> cells) {
    merge_results(own, with_cells(own, std::move(cells)), "a job's cells");
    if (must_replace && !own.has_measurements()) return;
    update_study(folder, own, std::exchange(must_replace, false), console());
  }
};

bool is_measured(const ScalingResults& results, const Cell& cell) {
  const Cell* found = results.find(cell);
  return found != nullptr && found->measured;
}

// Has `launch` run a job that measures the cells, and returns its exit code.
template <class Launch>
int run_cells(Recorder& recorder, const std::vector<Cell>& cells, const Launch& launch) {
  const SweepMessage order{recorder.must_replace ? 1 : 0, with_cells(recorder.own, cells)};
  const SweepMessage reply = SweepMessage::parse(launch(order.text()));
  if (reply.results.has_measurements()) recorder.must_replace = false;
  recorder.add(reply.results.cells);
  return reply.number;
}

int run_fresh(Recorder& recorder, JobCommand& command, Launcher& launcher, Cell cell) {
  try {
    return run_cells(recorder, {cell}, [&](const std::string& note) {
      return launcher.run_fresh_job(command, note, cell.ranks);
    });
  } catch (...) {
    const Failure failure = current_failure();
    const bool is_for_a_signal = failure.exit_code() > exit_code_of_signal(0);
    if (is_for_a_signal) throw;
    cell.error = with_usable_advice(failure.what(), "scaling");
    recorder.add({cell});
    print_log(describe_cell(cell));
    return failure.exit_code();
  }
}

class ScalingCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"scaling", "Time training over strategies and rank counts, and write a report",
            "shardlm scaling --strategies ddp,fsdp --rank-counts 1,2,4 --output study"};
  }

  void add_flags(Flags& flags) override {
    flags.add({"--output", "DIR", "The folder for the report. Jobs may share it, and add to it"},
              path_setter(output_));
    flags.add_texts(
        {"--merge", "DIR", "Run nothing, but add this study's results; may be repeated"}, merged_);
    flags.add_switch("--overwrite", "Drop the results that --output has, once there is a new one",
                     overwrite_);
    Flags group;
    add_job_flags(group);
    flags.adopt_noting(group, given_job_flags_);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    if (output_.empty()) throw InputError("--output is missing: name a folder for the report");
    if (merged_.empty()) {
      sweep(launcher);
    } else if (launcher.is_first_process()) {
      merge();
    }
    if (launcher.is_first_process()) print_results(read_study(output_));
  }

  // The note has the cells, and 1 if they replace the study. The result has what became of them,
  // and the exit code of the last that failed, or 0.
  std::string run_rank(const Rank& rank) override {
    const TimedJob timed = timed_job();
    std::string note = rank.note;
    broadcast_sequence(rank.communicator, note, 0);
    const auto [must_replace, plan] = SweepMessage::parse(note);
    Recorder recorder{output_, with_cells(plan, {}), must_replace == 1};
    int exit_code = 0;
    // Under an outside launcher, a run that the kernel kills for its memory ends the job. So the
    // strategies that need least go first.
    for (Cell cell : std::views::reverse(plan.cells)) {
      if (cell.key() != plan.cells.back().key()) forget_peak_memory();
      // This stays if the job is killed.
      cell.error = "the job ended before this run did";
      if (rank.is_first()) recorder.add({cell});
      try {
        cell.measured = timed.measure(cell.strategy, rank);
      } catch (...) {
        const Failure failure = agreed_failure(rank.communicator);
        cell.error = with_usable_advice(failure.what(), "scaling");
        exit_code = failure.exit_code();
      }
      if (!rank.is_first()) continue;
      recorder.add({cell});
      print_log(describe_cell(cell));
    }
    return SweepMessage{exit_code, recorder.own}.text();
  }

 private:
  void add_job_flags(Flags& flags) {
    add_model_flag(flags, training_.model);
    flags.add({"--strategies", "A,B,...", "Strategies to time (default: ddp,zero1,zero2,fsdp)"},
              [this](const std::string& text) { strategies_ = parse_strategies(text); });
    flags.add_numbers({"--rank-counts", "1,2,4",
                       "Rank counts (default: 1, 2, 4 and on, as the cores or hosts allow)"},
                      rank_counts_, {1, max_ranks});
    flags.add_switch("--weak", "Weak scaling: --batch-size counts each rank's rows", is_weak_);
    flags.add_number({"--steps", "N", "Timed steps"}, steps_, {1, 1e6});
    flags.add_number({"--warm-up", "N", "Untimed steps before them"}, warm_up_, {0, 1e6});
    Flags training;
    training_.add_speed_flags(training);
    training_.add_memory_flags(training);
    training_.add_learning_flags(training);
    flags.adopt(training, {"--steps", "--epochs", "--eval-data", "--eval-fraction", "--eval-every",
                           "--keep-best", "--patience", "--save-every"});
    // Were the cores divided among the ranks, as elsewhere, more ranks would add nothing.
    job.threads = 1;
    flags.add_number({"--threads", "T", "Threads of each rank (default: 1)"}, job.threads,
                     {1, max_threads});
    Flags ranks;
    job.add_to(ranks);
    flags.adopt(ranks, {"--ranks", "--split", "--threads"});
  }

  TimedJob timed_job() const {
    const bool has_data = training_.given.contains("--data");
    const bool needs_only_config = !has_data && training_.given.contains("--from-scratch");
    TrainingJob training = training_.find_job(
        console(),
        [&](TrainSettings& settings) { settings.execution.strategy = *strategies_.rbegin(); },
        needs_only_config ? ModelFiles::config : ModelFiles::all);
    const ModelSpec spec = read_training_spec(training.model_folder, training.settings);
    training.settings.steps = warm_up_ + steps_;
    std::optional<int64_t>& length = training.settings.rows.max_length;
    if (!has_data && !length) length = std::min(default_row_length, spec.context);
    return {training, spec, warm_up_, is_weak_};
  }

  std::set<int> rank_counts(const Launcher& launcher) const {
    if (const std::optional<int> started = launcher.outside_ranks()) {
      if (!rank_counts_.empty() && rank_counts_ != std::vector{*started} &&
          launcher.is_first_process()) {
        console().note("--rank-counts is ignored, as mpiexec or srun started {} ranks", *started);
      }
      return {*started};
    }
    if (!rank_counts_.empty()) return {rank_counts_.begin(), rank_counts_.end()};
    std::set<int> counts{1};
    if (!job.hosts.listed.empty()) {
      const int all = job.hosts.rank_count(std::nullopt);
      for (int ranks = 2; ranks < 2 * all; ranks *= 2) {
        counts.insert(std::min(ranks, all));
      }
      return counts;
    }
    const int64_t cores = std::ssize(HostCpus().allowed_cores());
    for (int ranks = 2; ranks * *job.threads <= cores; ranks *= 2) {
      counts.insert(ranks);
    }
    return counts;
  }

  // Measures the cells that the study still lacks, and stores each as soon as it is known. A cell
  // that fails is stored with its error. This throws only if all do.
  void sweep(Launcher& launcher) {
    const TimedJob timed = timed_job();
    const std::set<int> counts = rank_counts(launcher);
    if (!launcher.is_first_process()) {
      launcher.run_job(*this, "");
      return;
    }
    const ScalingResults plan = timed.describe(job);
    Recorder recorder{output_, plan, overwrite_ && holds_a_report(output_)};
    const ScalingResults earlier =
        recorder.must_replace ? plan : update_study(output_, plan, false, console());
    std::vector<Cell> cells;
    for (const int ranks : counts) {
      for (const StrategyKind strategy : strategies_) {
        cells.push_back({strategy, ranks});
      }
    }
    const size_t kept =
        std::erase_if(cells, [&](const Cell& cell) { return is_measured(earlier, cell); });
    if (kept > 0)
      console().note("keeping {} of these runs from before; --overwrite starts anew", kept);

    int exit_code = 0;
    if (launcher.outside_ranks()) {
      exit_code = run_cells(recorder, cells,
                            [&](const std::string& note) { return launcher.run_job(*this, note); });
    } else {
      for (const Cell& cell : cells) {
        exit_code = run_fresh(recorder, *this, launcher, cell);
      }
    }
    if (kept == 0 && !recorder.own.has_measurements()) {
      throw Failure(std::max(exit_code, exit_failure), "every run failed");
    }
  }

  void merge() const {
    if (!given_job_flags_.empty()) {
      throw InputError("--merge runs nothing, so it cannot go with {}", *given_job_flags_.begin());
    }
    ScalingResults all;
    for (const std::string& path : merged_) {
      merge_results(all, read_study(path), "--merge " + path);
    }
    update_study(output_, all, overwrite_, console());
  }

  void print_results(const ScalingResults& results) const {
    const std::string last_line = fmt::format("The report is {}\n", report_in(output_).string());
    if (json_) {
      print_output(results_json(results));
      print_log(last_line);
      return;
    }
    std::string text = fmt::format("{}\n\n{}\n", finding_of(results).text,
                                   format_table(figures_table(figures_of(results))));
    for (const Cell& cell : results.cells) {
      if (!cell.measured) text += describe_cell(cell);
    }
    for (const std::string& caveat : caveats_of(results)) {
      text += caveat + '\n';
    }
    print_output(text + last_line);
  }

  std::filesystem::path output_;
  std::vector<std::string> merged_;
  bool overwrite_ = false;
  bool json_ = false;
  FlagNames given_job_flags_;

  std::set<StrategyKind> strategies_{StrategyKind::ddp, StrategyKind::zero1, StrategyKind::zero2,
                                     StrategyKind::fsdp};
  std::vector<int> rank_counts_;
  bool is_weak_ = false;
  int64_t steps_ = 5;
  int64_t warm_up_ = 2;
  TrainFlags training_;
};

}  // namespace

std::unique_ptr<Command> scaling_command() {
  return std::make_unique<ScalingCommand>();
}

}  // namespace shardlm
