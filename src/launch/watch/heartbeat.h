// A rank's side of the watch. Whatever its main thread is doing, another shows that the rank lives,
// and does what the monitor says.
#pragma once

#include <chrono>
#include <functional>

#include "launch/failure.h"
#include "launch/watch/channel.h"

namespace shardlm {

enum class HeartbeatEnd { closed, silent, dismissed };

// That thread's loop. Only a monitor that is to answer heartbeats can be found silent.
HeartbeatEnd run_heartbeat(Channel& channel, std::chrono::milliseconds timeout,
                           bool expects_answers,
                           const std::function<void(const Failure&)>& on_ending,
                           const std::function<void(bool)>& on_regroup = {});

}  // namespace shardlm
