// A limit for calls that have none of their own, such as MPI's start and end.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "launch/awake_clock.h"

namespace shardlm {

// Calls `expire` on another thread, unless it is destroyed within `limit`.
class Deadline {
 public:
  Deadline(std::chrono::milliseconds limit, std::function<void()> expire)
      : thread_([limit, expire = std::move(expire)](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any never;
          for (AwakeClock clock(beat_interval(limit)); clock.now() < limit;) {
            never.wait_for(lock, stop, beat_interval(limit), [] { return false; });
            if (stop.stop_requested()) return;
          }
          expire();
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace shardlm
