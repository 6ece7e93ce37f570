// shardlm bench: times prompts and generation for each batch size and rank count.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "formats/json/json_file.h"
#include "launch/output.h"
#include "measure/bench_report.h"

namespace shardlm {
namespace {

Flags setting_flags(BenchmarkSettings& settings) {
  Flags flags;
  flags.add_numbers({"--batch-sizes", "1,4,16", "Sequences at a time (default: 1)"},
                    settings.batch_sizes, {1, 4096});
  flags.add_number({"--input-length", "N", "Tokens in each prompt"}, settings.input_length,
                   {1, 1e8});
  flags.add_number({"--output-length", "N", "Tokens in each reply"}, settings.output_length,
                   {2, 1e8});
  flags.add_number({"--warm-up", "N", "Untimed runs"}, settings.warm_up, {0, 1e6});
  flags.add_number({"--iterations", "N", "Timed runs"}, settings.iterations, {1, 1e6});
  return flags;
}

// The file's keys are the flags' names, so both take the same values and give the same errors.
void apply_input_config(const std::string& path, const FlagNames& given,
                        BenchmarkSettings& settings) {
  const Json config = read_json_file(path);
  if (!config.is_object()) throw InputError("{} must hold a JSON object", path);
  // A value that a flag overrides is only checked.
  BenchmarkSettings overridden;
  for (const auto& [key, value] : config.items()) {
    std::string name = "--" + key;
    std::ranges::replace(name, '_', '-');
    const Flags flags = setting_flags(given.contains(name) ? overridden : settings);
    const auto flag = std::ranges::find(flags.all(), name,
                                        [](const Flags::Flag& known) { return known.help.name; });
    if (flag == flags.all().end()) {
      throw InputError(
          "{}: unknown key {}; the keys are batch_sizes, input_length, output_length, warm_up and "
          "iterations",
          path, key);
    }
    const std::string text = value.dump();
    try {
      flag->set(value.is_array() ? text.substr(1, text.size() - 2) : text);
    } catch (const InputError& error) {
      throw InputError("{}: {}: {}", path, key, error.what());
    }
  }
}

class BenchCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"bench", "Time prompts and generation",
            "shardlm bench --batch-sizes 1,4 --rank-counts 1,2"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_, {"--adapter"});
    flags.add_switch("--random-weights", "Needs only config.json", model_.random_weights);
    flags.adopt_noting(setting_flags(settings_), given_);
    flags.add_text({"--input-config", "FILE", "Those five settings as JSON; flags win over it"},
                   input_config_);
    Flags counts;
    counts.add_numbers({"--rank-counts", "1,2,3", "Repeat the benchmark on each number of ranks"},
                       rank_counts_, {1, max_ranks});
    flags.add(counts.all()[0].help, [this, set = counts.all()[0].set](const std::string& text) {
      set(text);
      job.cut.allows_fewer_stages = true;
    });
    job.add_to(flags);
    job.cut.add_stages_to(flags);
    job.add_profile_to(flags);
    add_json_flag(flags, json_);
    flags.add_switch("--csv", "Print the results as CSV", csv_);
  }

  void run(Launcher& launcher) override {
    if (json_ && csv_) throw InputError("give only one of --json and --csv");
    if (!rank_counts_.empty() && job.cut.rank_count()) {
      throw InputError("--rank-counts cannot be combined with --ranks or --split");
    }
    if (rank_counts_.size() > 1 && !job.profile.value_or("").empty()) {
      throw InputError("--profile can save the trace of one rank count only; leave its file out");
    }
    if (input_config_) apply_input_config(*input_config_, given_, settings_);
    const OpenedModel model = model_for(settings_).open(console());
    if (settings_.input_length + settings_.output_length > model.spec.context) {
      throw InputError(
          "--input-length {} and --output-length {} together are past the model's context of {}",
          settings_.input_length, settings_.output_length, model.spec.context);
    }

    // The file may be a pipe, so the ranks are told the settings and do not read it again.
    const std::string note = Json{settings_.batch_sizes, settings_.input_length,
                                  settings_.output_length, settings_.warm_up, settings_.iterations}
                                 .dump();
    std::vector<std::string> jobs;
    if (rank_counts_.empty()) jobs.push_back(launcher.run_job(*this, note));
    for (const int ranks : rank_counts_) {
      jobs.push_back(launcher.run_fresh_job(*this, note, ranks));
    }
    if (!launcher.is_first_process()) return;
    const ReportStyle text_style = csv_ ? ReportStyle::csv : ReportStyle::table;
    print_output(format_report(model, settings_, jobs, json_ ? ReportStyle::json : text_style));
  }

  std::string run_rank(const Rank& rank) override {
    const Json note = Json::parse(rank.note);
    const BenchmarkSettings settings{note[0], note[1], note[2], note[3], note[4]};
    return run_benchmarks(rank, model_for(settings).open(rank), settings);
  }

 private:
  ModelSettings model_for(const BenchmarkSettings& settings) const {
    return model_.with_context(settings.input_length + settings.output_length);
  }

  ModelSettings model_;
  BenchmarkSettings settings_;
  std::optional<std::string> input_config_;
  FlagNames given_;
  std::vector<int> rank_counts_;
  bool json_ = false;
  bool csv_ = false;
};

}  // namespace

std::unique_ptr<Command> bench_command() {
  return std::make_unique<BenchCommand>();
}

}  // namespace shardlm
