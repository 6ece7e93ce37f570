// Shows on standard error how far a long wait has come: as one line that is redrawn on a terminal,
// and elsewhere as a line every few seconds.
#pragma once

#include <chrono>
#include <string_view>

namespace shardlm {

struct PromptProgress;

class ProgressLine {
 public:
  // A short wait shows nothing.
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  // As "label [=====     ] detail". Most calls come too soon after the last, and do nothing.
  void show(std::string_view label, double fraction, std::string_view detail);
  void show(const PromptProgress& progress);

  // Before anything else is printed. The next show() may draw it again.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;

  bool is_terminal_;
  bool is_drawn_ = false;
  Clock::time_point next_update_;
};

}  // namespace shardlm
