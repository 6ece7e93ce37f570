// Waiting with a deadline, for libraries whose own waits burn a core and never give up.
#pragma once

#include <chrono>
#include <functional>

#include "base/waitable_counter.h"

namespace shardlm {

// Sleeps between the polls of a long wait. False if the time ran out, not counting any in which
// this process was suspended.
bool poll_until(const std::function<bool()>& is_done, WaitStyle style,
                std::chrono::steady_clock::duration timeout);

}  // namespace shardlm
