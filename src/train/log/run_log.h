// A run's record in its output folder: metrics.jsonl, and event files for TensorBoard.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "train/step_report.h"

namespace shardlm {

constexpr std::string_view metrics_name = "metrics.jsonl";

class RunLog {
 public:
  virtual ~RunLog() = default;

  // Others can read the step when this returns.
  virtual void append(const StepReport& report) = 0;
  // Waits until it is all on the disk.
  virtual void sync() = 0;
};

// The step's line in metrics.jsonl, with its line ending.
std::string metrics_line(const StepReport& report);

// Whether the file has nothing but such lines, of which a crash may have torn the last.
bool holds_only_metrics(const std::filesystem::path& path);

// Keeps the first `steps_done` steps of an earlier record, and drops the rest.
std::unique_ptr<RunLog> open_run_log(const std::filesystem::path& output, int64_t steps_done);

}  // namespace shardlm
