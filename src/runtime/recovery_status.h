// How a command with --min-ranks stands: the ranks that it has, and what became of the others.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace shardlm {

struct RecoveryStatus {
  struct Missing {
    // In a job of all the ranks.
    int rank = 0;
    std::string host;
    bool is_left_out = false;
  };

  struct Event {
    // Since 1970.
    int64_t time_s = 0;
    std::string text;
  };

  // A new job has yet to load its shares.
  bool is_recovering = false;
  int full_ranks = 1;
  int min_ranks = 1;
  // How many jobs were started after a fault, and how many took ranks back.
  int64_t recoveries = 0;
  int64_t returns = 0;
  // One for each rank of the present job. They are empty without --hosts.
  std::vector<std::string> hosts;
  std::vector<Missing> missing;
  // The latest few, oldest first.
  std::deque<Event> events;
};

}  // namespace shardlm
