// Ends the process with one line where it would otherwise abort: when an exception leaves a thread
// or a destructor, and when memory runs out in the bridge, whose Rust code cannot unwind from that.
#pragma once

#include <functional>

#include "launch/failure.h"

namespace shardlm {

// `speak` is called once, on the thread that failed, and then the process exits. Set it before
// other threads start.
void set_last_resort(std::function<void(const Failure&)> speak);

}  // namespace shardlm
