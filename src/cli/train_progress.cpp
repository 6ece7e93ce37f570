#include "cli/train_progress.h"

#include <fmt/format.h>
#include <cmath>
#include <optional>

#include "launch/output.h"

namespace shardlm {
namespace {

constexpr std::chrono::seconds step_line_interval{5};
constexpr double smoothing = 0.8;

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

}  // namespace

void TrainProgress::start(int64_t steps_done) {
  first_step_ = steps_done;
  start_ = Clock::now();
}

void TrainProgress::show(const StepReport& report) {
  recent_tokens_ = smoothing * recent_tokens_ + static_cast<double>(report.tokens);
  recent_seconds_ = smoothing * recent_seconds_ + report.seconds;
  const std::string step = fmt::format("step {}/{}", report.step, report.total_steps);
  const bool is_first_or_last = report.step == first_step_ + 1 || report.step == report.total_steps;
  if (report.eval_loss) {
    print_line(fmt::format("{}  {}  eval {}", step, describe(report),
                           describe_loss(*report.eval_loss, report.eval_preferences)));
  } else if (is_first_or_last || (!draws_bar_ && Clock::now() >= next_line_)) {
    next_line_ = Clock::now() + step_line_interval;
    print_line(fmt::format("{}  {}", step, describe(report)));
  } else if (draws_bar_) {
    bar_.show(step, static_cast<double>(report.step) / static_cast<double>(report.total_steps),
              describe(report));
  }
}

void TrainProgress::print_line(std::string_view text) {
  bar_.clear();
  print_log(fmt::format("{}\n", text));
}

std::string TrainProgress::describe(const StepReport& report) const {
  // By the wall's clock, so that evaluation and saving count.
  const double elapsed_s = std::chrono::duration<double>(Clock::now() - start_).count();
  const auto steps_left = static_cast<double>(report.total_steps - report.step);
  const double left_s = elapsed_s * steps_left / static_cast<double>(report.step - first_step_);
  const std::string time =
      steps_left > 0 ? format_duration(left_s) + " left" : "took " + format_duration(elapsed_s);
  return fmt::format("{}  {:.0f} tokens/s  {}", describe_loss(report.loss, report.preferences),
                     recent_tokens_ / recent_seconds_, time);
}

}  // namespace shardlm
