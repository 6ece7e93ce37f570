// Shows a training run on standard error: a bar on a terminal, and elsewhere a line now and then.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "train/step_report.h"

namespace shardlm {

// "45s", "12m05s" or "3h20m".
std::string format_duration(double seconds);

class TrainProgress {
 public:
  explicit TrainProgress(bool draws_bar) : draws_bar_(draws_bar) {}
  TrainProgress(const TrainProgress&) = delete;
  TrainProgress& operator=(const TrainProgress&) = delete;
  ~TrainProgress() { end_bar(); }

  // Starts the clock.
  void start(int64_t steps_done);
  void show(const StepReport& report);

  // On a line of its own.
  void print_line(std::string_view text);
  void end_bar();

 private:
  using Clock = std::chrono::steady_clock;

  std::string describe(const StepReport& report) const;

  bool draws_bar_;
  bool has_bar_ = false;
  int64_t first_step_ = 0;
  Clock::time_point start_;
  Clock::time_point next_update_;
  // Sums in which older steps count less and less.
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

}  // namespace shardlm
