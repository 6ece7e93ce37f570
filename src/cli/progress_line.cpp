#include "cli/progress_line.h"

#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <string>
#include <utility>

#include "infer/request.h"
#include "launch/output.h"
#include "launch/terminal.h"

namespace shardlm {
namespace {

constexpr std::chrono::milliseconds first_redraw_delay{500};
constexpr std::chrono::milliseconds redraw_interval{100};
constexpr std::chrono::milliseconds logged_progress_interval{5000};
constexpr int progress_bar_width = 20;

}  // namespace

ProgressLine::ProgressLine()
    : is_terminal_(isatty(STDERR_FILENO) != 0 && !is_dumb_terminal()),
      next_update_(Clock::now() + (is_terminal_ ? first_redraw_delay : logged_progress_interval)) {}

void ProgressLine::show(std::string_view label, double fraction, std::string_view detail) {
  if (Clock::now() < next_update_) return;
  next_update_ = Clock::now() + (is_terminal_ ? redraw_interval : logged_progress_interval);
  if (!is_terminal_) return print_log(fmt::format("{}: {}\n", label, detail));
  const std::string filled(static_cast<size_t>(progress_bar_width * std::clamp(fraction, 0.0, 1.0)),
                           '=');
  // Wrapping is off meanwhile, or each redraw on a narrow terminal would leave a line behind.
  // The cursor goes back for the sake of print_notice().
  print_log(fmt::format("\r\x1b[K\x1b[?7l{} [{:{}}] {}\x1b[?7h\r", label, filled,
                        progress_bar_width, detail));
  is_drawn_ = true;
}

void ProgressLine::show(const PromptProgress& progress) {
  const int64_t read = progress.read_tokens - progress.cached_tokens;
  const int64_t total = progress.prompt_tokens - progress.cached_tokens;
  show("Reading the prompt", static_cast<double>(read) / static_cast<double>(total),
       fmt::format("{} of {} tokens", read, total));
}

void ProgressLine::clear() {
  if (std::exchange(is_drawn_, false)) print_log("\r\x1b[K");
}

}  // namespace shardlm
