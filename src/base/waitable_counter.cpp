#include "base/waitable_counter.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <boost/core/yield_primitives.hpp>
#include <climits>
#include <ctime>

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Waking a sleeper costs tens of microseconds, so spinning should outlast the gaps in a step.
constexpr auto spin_time = 1ms;
constexpr auto yield_time = 50us;
constexpr int spins_between_clock_reads = 64;

bool has_reached(uint32_t value, uint32_t target) {
  return static_cast<int32_t>(value - target) >= 0;
}

}  // namespace

void WaitableCounter::advance(uint32_t amount) {
  value_.fetch_add(amount);
  if (sleepers_.load() != 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool WaitableCounter::wait_for(uint32_t target, WaitStyle style, std::chrono::nanoseconds timeout) {
  if (has_reached(value(), target)) return true;
  const auto start = Clock::now();

  const bool spins = style == WaitStyle::spin;
  const auto awake_time =
      std::min<std::chrono::nanoseconds>(spins ? spin_time : yield_time, timeout);
  while (Clock::now() - start < awake_time) {
    if (!spins) sched_yield();
    for (int look = 0; look < (spins ? spins_between_clock_reads : 1); ++look) {
      if (has_reached(value(), target)) return true;
      // Leaves the core to its other hardware thread.
      boost::core::sp_thread_pause();
    }
  }

  while (true) {
    const uint32_t seen = value();
    if (has_reached(seen, target)) return true;
    const std::chrono::nanoseconds left = timeout - (Clock::now() - start);
    if (left <= 0ns) return false;
    const timespec limit{.tv_sec = left / 1s, .tv_nsec = (left % 1s).count()};
    // The kernel compares the counter with `seen` again, so no advance is missed.
    sleepers_.fetch_add(1);
    syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    sleepers_.fetch_sub(1);
  }
}

void WaitableCounter::wait(uint32_t target, WaitStyle style) {
  while (!wait_for(target, style, 1h)) {
  }
}

}  // namespace shardlm
