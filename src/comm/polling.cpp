#include "comm/polling.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A rank with a core of its own stays awake through the gaps in a step over a slow link.
constexpr Clock::duration spin_time = 20ms;
constexpr Clock::duration yield_time = 1ms;
constexpr Clock::duration longest_sleep = 10ms;
// A longer gap between two polls means that this process was suspended.
constexpr Clock::duration longest_counted_gap = 1s;
// Sleeping for this fraction of the time waited so far bounds the delay that sleep adds.
constexpr int sleep_divisor = 16;
// A poll that moved bytes takes much longer than the quickest. Over TCP a long message moves only
// during polls, so it takes some idle ones in a row to sleep.
constexpr int busy_poll_factor = 4;
constexpr int idle_polls_before_sleep = 8;

}  // namespace

bool poll_until(const std::function<bool()>& is_done, WaitStyle style, Clock::duration timeout) {
  Clock::duration waited{};
  Clock::duration quickest_poll = longest_counted_gap;
  int idle_polls = 0;
  Clock::time_point start = Clock::now();
  while (true) {
    if (is_done()) return true;
    if (waited >= timeout) return false;

    const Clock::duration poll = Clock::now() - start;
    quickest_poll = std::min(quickest_poll, poll);
    idle_polls = poll > (busy_poll_factor * quickest_poll) + 1us ? 0 : idle_polls + 1;
    if (waited < (style == WaitStyle::spin ? spin_time : yield_time)) {
      if (style == WaitStyle::yield) std::this_thread::yield();
    } else if (idle_polls >= idle_polls_before_sleep) {
      std::this_thread::sleep_for(std::min(waited / sleep_divisor, longest_sleep));
      idle_polls = 0;
    }
    const Clock::time_point now = Clock::now();
    waited += std::min(now - std::exchange(start, now), longest_counted_gap);
  }
}

}  // namespace shardlm
