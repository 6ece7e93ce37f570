#include "cli/train_progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "launch/output.h"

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

}  // namespace

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

void TrainProgress::start(int64_t steps_done) {
  first_step_ = steps_done;
  start_ = Clock::now();
}

void TrainProgress::show(const StepReport& report) {
  recent_tokens_ = smoothing * recent_tokens_ + static_cast<double>(report.tokens);
  recent_seconds_ = smoothing * recent_seconds_ + report.seconds;
  if (report.eval_loss) {
    print_line(fmt::format("{}  eval loss {:.4f}", describe(report), *report.eval_loss));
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

void TrainProgress::print_line(std::string_view text) {
  print_log(fmt::format("{}{}\n", has_bar_ ? clear_line : "", text));
  has_bar_ = false;
}

void TrainProgress::end_bar() {
  if (has_bar_) print_log("\n");
  has_bar_ = false;
}

std::string TrainProgress::describe(const StepReport& report) const {
  // By the wall's clock, so that evaluation and saving count.
  const double elapsed_s = std::chrono::duration<double>(Clock::now() - start_).count();
  const auto steps_left = static_cast<double>(report.total_steps - report.step);
  const double left_s = elapsed_s * steps_left / static_cast<double>(report.step - first_step_);
  const std::string time =
      steps_left > 0 ? format_duration(left_s) + " left" : "took " + format_duration(elapsed_s);
  return fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s  {}", report.step,
                     report.total_steps, report.loss, recent_tokens_ / recent_seconds_, time);
}

}  // namespace shardlm
