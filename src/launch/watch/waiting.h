// Waits for descriptors, with deadlines that do not run out while a whole job is suspended.
#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace shardlm {

// How often a rank shows that it is alive, if it is given up after `timeout`.
constexpr std::chrono::milliseconds heartbeat_interval(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout / 8, std::chrono::seconds(1));
}

inline bool has_event(int descriptor, short events, std::chrono::milliseconds patience = {}) {
  pollfd watched{.fd = descriptor, .events = events};
  return poll(&watched, 1, static_cast<int>(patience.count())) == 1;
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

// A limit for calls that have none of their own, such as MPI's start and end. The thread calls
// `expire`, unless it is destroyed within `limit`.
inline std::jthread start_deadline(std::chrono::milliseconds limit, std::function<void()> expire) {
  return std::jthread([limit, expire = std::move(expire)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    for (AwakeClock clock(heartbeat_interval(limit)); clock.now() < limit;) {
      never.wait_for(lock, stop, heartbeat_interval(limit), [] { return false; });
      if (stop.stop_requested()) return;
    }
    expire();
  });
}

}  // namespace shardlm
