// shardlm scaling: times one training job for each strategy and rank count, as one report.
#include <fmt/format.h>
#include <algorithm>
#include <set>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/host_cpus.h"
#include "cli/model_folder.h"
#include "cli/scaling/figures.h"
#include "cli/scaling/study_folder.h"
#include "cli/scaling/sweep.h"
#include "cli/train_flags.h"
#include "launch/output.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

constexpr int64_t default_row_length = 256;

void adopt_all_but(const FlagNames& left_out, const Flags& group, Flags& flags) {
  for (const Flags::Flag& flag : group.all()) {
    if (!left_out.contains(flag.help.name)) flags.adopt(flag);
  }
}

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
    add_noting(flags, group, given_job_flags_);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    if (output_.empty()) throw InputError("--output is missing: name a folder for the report");
    if (merged_.empty()) {
      sweep({timed_job(), output_, overwrite_, strategies_, rank_counts(launcher)}, *this,
            launcher);
    } else if (launcher.is_first_process()) {
      merge();
    }
    if (launcher.is_first_process()) print_results(read_study(output_));
  }

  std::string run_rank(const Rank& rank) override {
    const TimedJob timed = timed_job();
    return measure_cells(timed, output_, rank);
  }

 private:
  void add_job_flags(Flags& flags) {
    add_model_flag(flags, model_);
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
    adopt_all_but({"--steps", "--epochs", "--eval-data", "--eval-every", "--save-every"}, training,
                  flags);
    // Were the cores divided among the ranks, as elsewhere, more ranks would add nothing.
    job.threads = 1;
    flags.add_number({"--threads", "T", "Threads of each rank (default: 1)"}, job.threads,
                     {1, 1024});
    Flags ranks;
    job.add_to(ranks);
    adopt_all_but({"--ranks", "--split", "--threads"}, ranks, flags);
  }

  TimedJob timed_job() const {
    const bool has_data = training_.is_given("--data");
    const bool needs_only_config = !has_data && training_.is_given("--from-scratch");
    const auto folder =
        trainable_model_folder(model_, needs_only_config ? ModelFiles::config : ModelFiles::all);
    const ModelSpec spec = read_trainable_spec(folder);
    TrainSettings settings = training_.unchecked_settings_for(spec);
    settings.execution.strategy = *strategies_.rbegin();
    training_.check(settings, spec);
    settings.steps = warm_up_ + steps_;
    std::optional<int64_t>& length = settings.rows.max_length;
    if (!has_data && !length) length = std::min(default_row_length, spec.context);
    return {{folder, model_, settings}, spec, warm_up_, is_weak_};
  }

  std::set<int> rank_counts(const Launcher& launcher) const {
    if (const std::optional<int> started = launcher.outside_ranks()) {
      if (!rank_counts_.empty() && rank_counts_ != std::vector{*started} &&
          launcher.is_first_process()) {
        print_log(fmt::format(
            "note: --rank-counts is ignored, as mpiexec or srun started {} ranks\n", *started));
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

  void merge() const {
    if (!given_job_flags_.empty()) {
      throw InputError("--merge runs nothing, so it cannot go with {}", *given_job_flags_.begin());
    }
    ScalingResults all;
    for (const std::string& path : merged_) {
      merge_results(all, read_study(path), "--merge " + path);
    }
    update_study(output_, all, overwrite_);
  }

  void print_results(const ScalingResults& results) const {
    const std::string last_line = fmt::format("The report is {}\n", report_in(output_).string());
    if (json_) {
      print_output(results_json(results));
      print_log(last_line);
      return;
    }
    std::string text = format_table(figures_table(figures_of(results))) + '\n';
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

  std::string model_;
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
