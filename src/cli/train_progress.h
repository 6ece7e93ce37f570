// Shows a run on standard error: a bar on a terminal, and elsewhere a line now and then.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "cli/progress_line.h"
#include "train/step_report.h"

namespace shardlm {

class TrainProgress {
 public:
  explicit TrainProgress(bool draws_bar) : draws_bar_(draws_bar) {}

  // Starts the clock.
  void start(int64_t steps_done);
  void show(const StepReport& report);
  // On a line of its own.
  void print_line(std::string_view text);
  void clear_bar() { bar_.clear(); }

 private:
  using Clock = std::chrono::steady_clock;

  std::string describe(const StepReport& report) const;

  bool draws_bar_;
  ProgressLine bar_;
  int64_t first_step_ = 0;
  Clock::time_point start_;
  Clock::time_point next_line_;
  // Sums in which older steps count less and less.
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

}  // namespace shardlm
