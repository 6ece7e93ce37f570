// What an engine has done and holds, for Prometheus.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "runtime/recovery_status.h"

namespace shardlm {

struct Histogram {
  static constexpr std::array bounds_s{0.01, 0.025, 0.05, 0.1,  0.25, 0.5,   1.0,
                                       2.5,  5.0,   10.0, 30.0, 60.0, 120.0, 300.0};

  void add(double seconds);

  // For each bound, how many were no longer.
  std::array<int64_t, bounds_s.size()> within{};
  int64_t count = 0;
  double sum_s = 0;
};

// What only the ranks know.
struct RunnerMetrics {
  int64_t running = 0;
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t loaded_prompt_tokens = 0;
  int64_t used_pages = 0;
  int64_t cached_pages = 0;
  int64_t free_pages = 0;
  bool operator==(const RunnerMetrics&) const = default;
};

struct Metrics {
  RunnerMetrics runner;
  int64_t waiting = 0;

  // Requests, by how they ended.
  int64_t stopped = 0;
  int64_t cut_short = 0;
  int64_t cancelled = 0;
  int64_t failed = 0;
  int64_t refused = 0;
  int64_t invalid = 0;
  // HTTP's, by route and status.
  std::map<std::pair<std::string, int>, int64_t> responses;

  // Of each prompt once, however many choices it has.
  int64_t prompt_tokens = 0;
  int64_t cached_prompt_tokens = 0;

  int64_t generated_tokens = 0;
  // Of the replies that have finished.
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;

  Histogram first_token;
  Histogram duration;
};

std::string prometheus_text(const Metrics& metrics, const std::optional<RecoveryStatus>& recovery);

}  // namespace shardlm
