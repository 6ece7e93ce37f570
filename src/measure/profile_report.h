// What --profile shows: a table of time by operation and rank, and a trace that Perfetto opens.
#pragma once

#include <functional>
#include <string>

#include "runtime/rank.h"

namespace shardlm {

// Collective. Runs `work` on a rank whose device and communicator time each call. Rank 0 then logs
// the table, and writes the trace if it has a path. Throws InputError beforehand if that file
// cannot be written, or holds something other than a trace.
void run_profiled(const Rank& rank, const std::string& trace_path,
                  const std::function<void(const Rank&)>& work);

}  // namespace shardlm
