#include "train/schedule.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <numbers>

namespace shardlm {
namespace {

double fraction(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
}

// Falls from 1 to 0 as `progress` goes from 0 to 1.
double half_cosine(double progress) {
  return (1 + std::cos(std::numbers::pi * std::min(progress, 1.0))) / 2;
}

double transformers_factor(ScheduleKind kind, int64_t step, int64_t warmup, int64_t total) {
  if (step < warmup) return fraction(step, warmup);
  if (kind == ScheduleKind::constant) return 1;
  if (kind == ScheduleKind::linear) return std::max(0.0, fraction(total - step, total - warmup));
  return half_cosine(fraction(step - warmup, total - warmup));
}

double deepspeed_rate(const ScheduleSettings& settings, int64_t steps_done, int64_t run_steps) {
  const DeepSpeedSchedule& own = *settings.deepspeed;
  const bool is_cosine = settings.kind == ScheduleKind::cosine;
  // Its schedulers start at -1 and advance after each update, so they lag a step behind.
  const int64_t step = steps_done - 1;
  if (step < 0) return is_cosine ? 0 : own.first_rate;

  const int64_t warmup = std::max<int64_t>(settings.warmup_steps, 2);
  const int64_t total = own.total_steps.value_or(run_steps);
  const auto above = [&](double floor, double factor) {
    return floor + (settings.learning_rate - floor) * factor;
  };
  if (step < warmup && own.has_logarithmic_warmup) {
    return above(own.first_rate, std::log(step + 1) / std::log(warmup));
  }
  if (step < warmup) return above(own.first_rate, fraction(step, warmup));
  // The cosine alone makes up for the lag.
  return above(own.last_rate,
               transformers_factor(settings.kind, is_cosine ? steps_done : step, warmup, total));
}

}  // namespace

double learning_rate_at(const ScheduleSettings& settings, int64_t steps_done, int64_t total_steps) {
  if (settings.deepspeed) return deepspeed_rate(settings, steps_done, total_steps);
  return settings.learning_rate *
         transformers_factor(settings.kind, steps_done, settings.warmup_steps, total_steps);
}

std::string describe(const ScheduleSettings& settings) {
  std::string text = fmt::format("{}, lr {}, {} warm-up steps", name_of(settings.kind),
                                 settings.learning_rate, settings.warmup_steps);
  if (const auto& own = settings.deepspeed) {
    text +=
        fmt::format(" (DeepSpeed: {} warm-up from {}, down to {} at step {})",
                    own->has_logarithmic_warmup ? "log" : "linear", own->first_rate, own->last_rate,
                    own->total_steps ? std::to_string(*own->total_steps) : "auto");
  }
  return text;
}

}  // namespace shardlm
