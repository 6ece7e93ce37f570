#include "train/log/run_log.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "formats/json/json_object.h"
#include "train/log/event_file.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// The fewest digits that round-trip. JSON has no NaN.
std::string as_json(double value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

double tokens_per_s(const StepReport& report) {
  return static_cast<double>(report.tokens) / report.seconds;
}

std::vector<double> peak_mebibytes(const StepReport& report) {
  std::vector<double> peaks(report.peak_resident_bytes.size());
  std::ranges::transform(report.peak_resident_bytes, peaks.begin(),
                         [](int64_t bytes) { return static_cast<double>(bytes) / mebibyte; });
  return peaks;
}

// Under the names that TRL gives them.
std::vector<std::pair<std::string, double>> further_metrics(
    std::optional<double> aux_loss, const std::optional<PreferenceScores>& pairs) {
  std::vector<std::pair<std::string, double>> metrics;
  if (pairs) {
    metrics = {
        {"rewards/chosen", pairs->chosen_reward}, {"rewards/rejected", pairs->rejected_reward},
        {"rewards/accuracies", pairs->accuracy},  {"rewards/margins", pairs->margin()},
        {"logps/chosen", pairs->chosen_log_prob}, {"logps/rejected", pairs->rejected_log_prob}};
  }
  if (aux_loss) metrics.emplace_back("aux_loss", *aux_loss);
  return metrics;
}

// Nothing for a line that a crash tore.
std::optional<int64_t> step_of(std::string_view line) {
  try {
    return JsonObject::parse(line, "").get<int64_t>("step");
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// Where the last line of a step up to `steps_done` ends, before its line feed.
int64_t end_of_steps(const fs::path& path, int64_t steps_done) {
  if (steps_done == 0 || !fs::exists(path)) return 0;
  std::ifstream file(path, std::ios::binary);
  int64_t end = 0;
  int64_t start = 0;
  for (std::string line; std::getline(file, line); start += std::ssize(line) + 1) {
    const std::optional<int64_t> step = step_of(line);
    if (step && *step <= steps_done) end = start + std::ssize(line);
  }
  if (!file.eof()) {
    throw InputError("{}: cannot be read: {}", path.string(),
                     std::generic_category().message(errno));
  }
  return end;
}

class FileLog final : public RunLog {
 public:
  FileLog(const fs::path& metrics, int64_t kept_bytes, const fs::path& events, int64_t steps_done)
      : metrics_(metrics, kept_bytes), events_(events, steps_done) {
    if (kept_bytes > 0) metrics_.append("\n");
  }

  void append(const StepReport& report) override {
    // Under train/ and eval/ the names are those of transformers' Trainer, so that runs compare.
    std::vector<Scalar> scalars{{"train/loss", report.loss},
                                {"train/grad_norm", report.grad_norm},
                                {"train/learning_rate", report.learning_rate},
                                {"train/epoch", report.epoch}};
    for (const auto& [name, value] : further_metrics(report.aux_loss, report.preferences)) {
      scalars.push_back({"train/" + name, value});
    }
    if (report.eval_loss) scalars.push_back({"eval/loss", *report.eval_loss});
    for (const auto& [name, value] : further_metrics({}, report.eval_preferences)) {
      scalars.push_back({"eval/" + name, value});
    }
    scalars.push_back({"system/tokens_per_s", tokens_per_s(report)});
    scalars.push_back(
        {"system/communication_share", report.communication_seconds / report.seconds});
    if (const std::vector<double> peaks = peak_mebibytes(report); !peaks.empty()) {
      scalars.push_back({"system/peak_rss_mb", std::ranges::max(peaks)});
    }
    events_.append(report.step, scalars);
    metrics_.append(metrics_line(report));
  }

  void sync() override {
    metrics_.sync();
    events_.sync();
  }

 private:
  LogFile metrics_;
  EventFile events_;
};

}  // namespace

std::string metrics_line(const StepReport& report) {
  std::string line = fmt::format(
      R"({{"step": {}, "loss": {}, "grad_norm": {}, "lr": {}, "tokens": {}, "tokens_per_s": {}, )"
      R"("peak_rss_mb": [{:.3f}], "total_steps": {}, "epoch": {}, "targets": {}, "seconds": {}, )"
      R"("communication_share": {})",
      report.step, as_json(report.loss), as_json(report.grad_norm), as_json(report.learning_rate),
      report.tokens, as_json(tokens_per_s(report)), fmt::join(peak_mebibytes(report), ", "),
      report.total_steps, as_json(report.epoch), report.targets, as_json(report.seconds),
      as_json(report.communication_seconds / report.seconds));
  for (const auto& [name, value] : further_metrics(report.aux_loss, report.preferences)) {
    line += fmt::format(R"(, "{}": {})", name, as_json(value));
  }
  if (report.eval_loss) line += R"(, "eval_loss": )" + as_json(*report.eval_loss);
  for (const auto& [name, value] : further_metrics({}, report.eval_preferences)) {
    line += fmt::format(R"(, "eval_{}": {})", name, as_json(value));
  }
  return line + "}\n";
}

bool holds_only_metrics(const fs::path& path) {
  constexpr std::string_view start = R"({"step": )";
  std::ifstream file(path, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    const bool is_torn = file.eof() && line.find('}') == std::string::npos;
    const bool is_ours = is_torn ? start.starts_with(line.substr(0, start.size()))
                                 : line.starts_with(start) &&
                                       line.find(R"("communication_share": )") != std::string::npos;
    if (!is_ours) return false;
  }
  return file.eof();
}

std::unique_ptr<RunLog> open_run_log(const fs::path& output, int64_t steps_done) {
  const fs::path metrics = output / metrics_name;
  return std::make_unique<FileLog>(metrics, end_of_steps(metrics, steps_done),
                                   output / "tensorboard", steps_done);
}

}  // namespace shardlm
