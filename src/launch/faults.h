// How the faults that end a job are worded, whoever started its ranks.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <string>
#include <vector>

#include "launch/failure.h"

namespace shardlm {

// `rank` is as rank_name() gives it.
inline Failure killed_rank(const std::string& rank, int process) {
  return {exit_failure,
          fmt::format("{} (process {}) was killed or crashed. The kernel's log says so if memory "
                      "ran out",
                      rank, process)};
}

inline Failure silent_ranks(const std::vector<std::string>& ranks, double timeout_s) {
  return {exit_failure, fmt::format("no sign of life from {} in {} s: frozen, or cut off. "
                                    "--host-timeout sets this limit",
                                    fmt::join(ranks, ", "), timeout_s)};
}

constexpr std::string_view network_advice =
    "The hosts must reach each other on any TCP port, so check their firewalls; if they have "
    "several networks, pick one with --interface";

}  // namespace shardlm
