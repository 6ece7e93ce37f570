// A part of a job that was killed, frozen or cut off, as against one that reported an error.
#pragma once

#include <optional>
#include <string>

namespace shardlm {

struct Loss {
  // Empty if the job has one host.
  std::string host;
  // Unknown before MPI has started, and for a whole host.
  std::optional<int> rank;
  bool is_whole_host = false;
};

}  // namespace shardlm
