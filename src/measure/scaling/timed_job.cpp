#include "measure/scaling/timed_job.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <random>
#include <set>

#include "base/descriptor.h"
#include "base/version.h"
#include "comm/exchange.h"
#include "measure/table.h"
#include "runtime/training.h"
#include "train/data/dataset.h"

namespace shardlm {
namespace {

// The same on every host, so each rank can make its own.
Descriptor arbitrary_rows(int64_t rows, int64_t length, int64_t vocabulary) {
  Descriptor file = memory_file();
  std::minstd_rand generator;
  std::vector<int64_t> ids(length);
  for (int64_t row = 0; row < rows; ++row) {
    std::ranges::generate(ids, [&] { return generator() % vocabulary; });
    append_to(file, fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(ids, ",")));
  }
  return file;
}

// By its tokens, as its path may differ from one host to the next.
std::string describe_data(const TrainingJob& training, const ModelSpec& spec) {
  const TrainSettings& settings = training.settings;
  if (settings.data.empty())
    return fmt::format("rows of {} arbitrary tokens", *settings.rows.max_length);
  const auto data = open_dataset(settings.data, training.model_folder, spec, settings.rows);
  int64_t tokens = 0;
  uint32_t checksum = 0;
  bool has_only_ids = true;
  for (int64_t record = 0; record < data->size(); ++record) {
    for (const TokenRow& row : data->rows(record)) {
      tokens += row.summary.tokens;
      checksum = 31 * checksum + row.summary.checksum;
      has_only_ids = has_only_ids && row.summary.source == RowSource::ids;
    }
  }
  const BatchSettings& batches = settings.batches;
  return fmt::format("{} rows, {} tokens, checksum {:08x}{}{}{}", data->size(), tokens, checksum,
                     batches.pack ? fmt::format(", packed to {}", data->max_length()) : "",
                     batches.shuffle ? fmt::format(", seed {}", batches.seed) : "",
                     has_only_ids ? "" : second_reading_mark);
}

std::string describe_trained(const std::optional<LoraSettings>& lora) {
  if (!lora) return "all parameters";
  const auto listed = [](std::string_view lead, const std::vector<std::string>& names) {
    return names.empty() ? "" : fmt::format("{} {}", lead, fmt::join(names, ", "));
  };
  return fmt::format("LoRA of rank {}{}{}{}", lora->rank, listed(" on", lora->targets),
                     listed(", and all of", lora->saved_modules),
                     lora->start ? ", from an adapter" : "");
}

std::string on_or_off(bool is_on) {
  return is_on ? "on" : "off";
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void summarize(const std::vector<StepReport>& steps, Measurement& measured) {
  std::vector<double> seconds;
  std::vector<double> rates;
  std::vector<double> shares;
  for (const StepReport& step : steps) {
    seconds.push_back(step.seconds);
    rates.push_back(static_cast<double>(step.tokens) / step.seconds);
    shares.push_back(std::min(1.0, step.communication_seconds / step.seconds));
  }
  measured.step_s = median(seconds);
  measured.tokens_per_s = median(rates);
  measured.communication_share = median(shares);
  for (const int64_t bytes : steps.back().peak_resident_bytes) {
    measured.peak_rss_mb.push_back(in_mebibytes(bytes));
  }
}

Measurement describe_machines(const Rank& rank) {
  std::set<int> hosts;
  for (int other = 0; other < rank.communicator.size(); ++other) {
    hosts.insert(rank.communicator.host_of(other));
  }
  const bool lacks_cores = rank.device.is_host() && rank.placement.wait_style != WaitStyle::spin;
  const std::vector<int> lacking = all_gather_values(rank.communicator, lacks_cores ? 1 : 0);
  return {.processor = rank.device.description(),
          .hosts = static_cast<int>(hosts.size()),
          .shares_cores = std::ranges::max(lacking) == 1};
}

// Empty by default, so that studies from before these settings go on.
std::string describe_options(const TrainSettings& settings) {
  std::string text;
  if (settings.base_format) text += fmt::format(", on {}", name_of(*settings.base_format));
  if (settings.balancing_coefficient != 0) text += ", with a balancing loss";
  const std::optional<bool> same_bits = settings.execution.same_bits;
  return text + (same_bits ? fmt::format(", same bits {}", on_or_off(*same_bits)) : "");
}

}  // namespace

ScalingResults TimedJob::describe(const ComputeSettings& compute) const {
  const TrainSettings& settings = training.settings;
  const ExecutionSettings& execution = settings.execution;
  const OptimizerSettings& optimizer = settings.optimizer;
  const std::optional<int64_t> micro = execution.micro_batch_size;
  return {.model = training.model_name,
          .is_weak = is_weak,
          .threads = *compute.threads,
          .job = {{"architecture", fmt::format("{}, {} layers, {} parameters", spec.family,
                                               spec.layers.size(), count_parameters(spec))},
                  {"data", describe_data(training, spec)},
                  {"batch", fmt::format("{} rows {}", settings.batches.batch_size,
                                        is_weak ? "for each rank" : "over all ranks")},
                  {"micro_batch", micro ? fmt::format("{} rows", *micro) : "automatic"},
                  {"precision", std::string(name_of(settings.precision))},
                  {"optimizer", fmt::format("{}{}", name_of(optimizer.kind),
                                            optimizer.momentum > 0 ? " with momentum" : "")},
                  {"trained", describe_trained(settings.lora) + describe_options(settings)},
                  {"recompute", on_or_off(execution.recompute)},
                  {"keep_gathered", on_or_off(execution.keep_gathered)},
                  {"overlap", execution.overlap ? on_or_off(*execution.overlap) : "automatic"},
                  {"steps", fmt::format("{} timed, after {} to warm up",
                                        *settings.steps - warm_up_steps, warm_up_steps)},
                  {"device", std::string(name_of(compute.device))},
                  {"threads", fmt::format("{} for each rank", *compute.threads)}},
          .versions = {fmt::format("shardlm {}", program_version())}};
}

Measurement TimedJob::measure(StrategyKind strategy, const Rank& rank) const {
  TrainingJob job = training;
  TrainSettings& settings = job.settings;
  settings.execution.strategy = strategy;
  if (strategy < StrategyKind::zero3) settings.execution.keep_gathered = false;
  if (is_weak) settings.batches.batch_size *= rank.communicator.size();
  Descriptor rows;
  if (settings.data.empty()) {
    rows = arbitrary_rows(settings.batches.batch_size, *settings.rows.max_length, spec.vocabulary);
    settings.data = {fmt::format("/proc/self/fd/{}", rows.number())};
  }

  Measurement measured = describe_machines(rank);
  std::vector<StepReport> timed;
  const TrainingHooks hooks{.on_notice = rank.console.on_notice(),
                            .on_step = [&](const StepReport& report) {
                              if (report.step > warm_up_steps) timed.push_back(report);
                            }};
  run_training(rank, job, hooks);
  if (rank.is_first()) summarize(timed, measured);
  return measured;
}

}  // namespace shardlm
