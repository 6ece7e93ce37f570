// The learning rate of each update.
#pragma once

#include <cstdint>

namespace shardlm {

enum class ScheduleKind { constant, linear, cosine };

struct ScheduleSettings {
  ScheduleKind kind = ScheduleKind::linear;
  double learning_rate = 5e-5;
  int64_t warmup_steps = 0;
};

// For the update that follows `steps_done` others, in a run of `total_steps`.
double learning_rate_at(const ScheduleSettings& settings, int64_t steps_done, int64_t total_steps);

}  // namespace shardlm
