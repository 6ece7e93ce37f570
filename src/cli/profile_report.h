// What --profile shows: a table of time by operation and rank, and a trace that Perfetto opens.
#pragma once

#include <cstdint>
#include <string>

#include "comm/communicator.h"
#include "comm/profile.h"

namespace shardlm {

// Over all ranks. That keeps a trace under 30 MB.
constexpr int64_t most_traced_calls = 250'000;

// Throws InputError if the file cannot be written, or holds something other than a trace.
void check_trace_file(const std::string& path);

// Collective. Rank 0 prints the table on standard error, and writes the trace if it has a path.
void report_profile(Communicator& communicator, const Profile& profile,
                    const std::string& trace_path);

}  // namespace shardlm
