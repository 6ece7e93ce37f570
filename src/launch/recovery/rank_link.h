// Under --min-ranks a command's work may pass through several jobs. This is what a rank knows of
// those before its own, and how it speaks to the supervisor, which outlives them all.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launch/watch/channel.h"

namespace shardlm {

struct JobHistory {
  // The count that the user asked for, and each rank's number in a job of that many.
  int full_ranks = 1;
  std::vector<int> places;
  // Whether an earlier job called report_ready().
  bool was_ready = false;
  // Whether every host was in such a job, and has not been away since.
  bool has_files = false;
  // Whether the job before this one ended well, so that failing now would bring it back.
  bool is_regroup = false;
  std::map<std::string, std::string> remembered;
};

Message history_message(const JobHistory& history);
JobHistory history_in(const Message& message);

// Only rank 0 calls the functions that tell the supervisor something.
class RankLink {
 public:
  RankLink(std::shared_ptr<const Channel> supervisor, JobHistory history)
      : supervisor_(std::move(supervisor)), history_(std::move(history)) {}

  const JobHistory& history() const { return history_; }

  // For the history of later jobs. Neither text may have a zero byte.
  void remember(const std::string& key, const std::string& value) const {
    supervisor_->send({Message::Kind::remember, 0, join_fields({key, value})});
  }

  std::optional<std::string> recall(const std::string& key) const {
    const auto found = history_.remembered.find(key);
    return found != history_.remembered.end() ? std::optional(found->second) : std::nullopt;
  }

  // The job has loaded, so an error from now on is not that of a host which was just taken back.
  void report_ready() const { supervisor_->send({Message::Kind::ready}); }

  // Work was done that a fault will not undo. Too many jobs in a row without any end the command.
  void report_progress() const { supervisor_->send({Message::Kind::progress}); }

  // On rank 0: lost ranks could be taken back, so the job should stop where that loses nothing.
  bool is_regroup_wanted() const { return is_regroup_wanted_; }
  void want_regroup(bool is_wanted) { is_regroup_wanted_ = is_wanted; }

  // This job is about to finish with work left. Another follows, unless the user has asked to stop.
  void request_next_job() const { supervisor_->send({Message::Kind::unfinished}); }

  // On rank 0, if the supervisor leads the work: the channel to its LeaderLink.
  std::optional<Channel> leader;

 private:
  std::shared_ptr<const Channel> supervisor_;
  JobHistory history_;
  std::atomic<bool> is_regroup_wanted_ = false;
};

}  // namespace shardlm
