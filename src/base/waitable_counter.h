// A counter that threads, or processes that share its memory, can wait on.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace shardlm {

// What a waiter does before it sleeps. Spinning pays only when every thread has a core of its own.
enum class WaitStyle { spin, yield };

// All-zero bytes are a valid WaitableCounter, so one can live in a fresh shared mapping.
class alignas(64) WaitableCounter {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }

  // Adds to it and wakes the waiters, who then see all that the caller wrote before.
  void advance(uint32_t amount = 1);

  // Returns true once the counter has reached `target`, false after `timeout`. The counter may
  // wrap around.
  bool wait_for(uint32_t target, WaitStyle style, std::chrono::nanoseconds timeout);

  // The same, for a wait that may rightly last for ever.
  void wait(uint32_t target, WaitStyle style);

 private:
  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace shardlm
