// The learning rate of each update.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

enum class ScheduleKind { constant, linear, cosine };

constexpr std::string_view name_of(ScheduleKind kind) {
  if (kind == ScheduleKind::constant) return "constant";
  return kind == ScheduleKind::linear ? "linear" : "cosine";
}

// What turns the three kinds into DeepSpeed's WarmupLR, WarmupDecayLR and WarmupCosineLR.
struct DeepSpeedSchedule {
  bool has_logarithmic_warmup = true;
  // Where the warm-up starts.
  double first_rate = 0;
  // Where the decay ends.
  double last_rate = 0;
  // Unset: the run's.
  std::optional<int64_t> total_steps;
};

struct ScheduleSettings {
  ScheduleKind kind = ScheduleKind::linear;
  double learning_rate = 5e-5;
  int64_t warmup_steps = 0;
  // Unset: the rates are those of transformers' get_scheduler().
  std::optional<DeepSpeedSchedule> deepspeed;
};

// For the update that follows `steps_done` others, in a run of `total_steps`.
double learning_rate_at(const ScheduleSettings& settings, int64_t steps_done, int64_t total_steps);

// Names every field, so equal texts mean equal schedules. Checkpoints store it: keep the wording.
std::string describe(const ScheduleSettings& settings);

}  // namespace shardlm
