// How long work that never prints tells how far it has come.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string_view>

namespace shardlm {

// Is called often, by one thread at a time, and may be empty. Work may consist of
// several tasks, one after the other, and `fraction` is of the present one.
using OnProgress = std::function<void(std::string_view task, double fraction)>;

// Counts the units of one task. Its arguments must outlive it.
class TaskProgress {
 public:
  TaskProgress(const OnProgress& on_progress, std::string_view task, int64_t total)
      : on_progress_(on_progress), task_(task), total_(std::max<int64_t>(total, 1)) {}

  void add(int64_t units) { reach(done_ + units); }

  void reach(int64_t done) {
    done_ = std::min(done, total_);
    if (on_progress_) on_progress_(task_, static_cast<double>(done_) / static_cast<double>(total_));
  }

 private:
  const OnProgress& on_progress_;
  std::string_view task_;
  int64_t total_;
  int64_t done_ = 0;
};

constexpr std::string_view loading_task = "Loading weights";

}  // namespace shardlm
