// Tells of losses and returns: on standard error, and in the status that a server shows.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launch/recovery/leader_link.h"
#include "launch/recovery/roster.h"

namespace shardlm {

class RecoveryLog {
 public:
  RecoveryLog(const Roster& roster, int min_ranks, LeaderLink& link);

  // Of a job with the roster's working ranks. `fault` is empty if the one before ended well.
  void note_new_job(std::string_view fault, const std::vector<int>& returned, Roster::Time now);
  void note_ready(Roster::Time now);
  void note_lost(const std::vector<int>& places);
  // After any other change to the roster.
  void publish();

 private:
  // "box2 is back", "2 ranks on box3 are back"
  std::vector<std::string> say_of(const std::vector<int>& places, std::string_view of_one,
                                  std::string_view of_several) const;
  std::string count_working() const;
  void announce(const std::string& text);

  const Roster& roster_;
  LeaderLink& link_;
  RecoveryStatus status_;
  Roster::Time job_start_{};
};

}  // namespace shardlm
