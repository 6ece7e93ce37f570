// Time for deadlines that must not run out while a whole job is suspended.
#pragma once

#include <algorithm>
#include <chrono>

namespace shardlm {

// How often a rank shows that it is alive, if it is given up after `timeout`.
constexpr std::chrono::milliseconds beat_interval(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout / 8, std::chrono::seconds(1));
}

constexpr double in_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

// To be read at least once a `tick`. A much longer gap means that this process was stopped.
class AwakeClock {
 public:
  explicit AwakeClock(std::chrono::milliseconds tick) : longest_gap_(2 * tick) {}

  // Since it was made.
  std::chrono::milliseconds now() {
    const Clock::time_point present = Clock::now();
    awake_ += std::min(present - last_reading_, longest_gap_);
    last_reading_ = present;
    return std::chrono::floor<std::chrono::milliseconds>(awake_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::duration longest_gap_;
  Clock::duration awake_{};
  Clock::time_point last_reading_ = Clock::now();
};

}  // namespace shardlm
