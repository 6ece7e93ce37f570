// What must outlive a job, such as a server's connections, is kept by a leader: a thread of the
// supervisor that hands work to each job's rank 0. This is what those two threads share.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>

#include "launch/watch/channel.h"
#include "runtime/recovery_status.h"

namespace shardlm {

class LeaderLink {
 public:
  // For the leader.

  // The channel to a new job's rank 0, which breaks when that job ends. Null if there is none yet.
  // Throws the Failure that ends the command, once there is one.
  std::shared_ptr<Channel> take_job();
  // As in RankLink. When a job finishes, another follows.
  bool is_regroup_wanted() const { return is_regroup_wanted_; }
  void report_progress() { has_progressed_ = true; }
  // No job is to follow the present one.
  void dismiss() { is_dismissed_ = true; }
  // From any thread.
  RecoveryStatus status() const;

  // For the supervisor.

  // Returns rank 0's end of the channel.
  Channel begin_job();
  void end_job();
  void fail(std::exception_ptr failure);
  void want_regroup(bool is_wanted) { is_regroup_wanted_ = is_wanted; }
  bool take_progress() { return has_progressed_.exchange(false); }
  bool is_dismissed() const { return is_dismissed_; }
  void publish(RecoveryStatus status);

 private:
  std::atomic<bool> is_regroup_wanted_ = false;
  std::atomic<bool> has_progressed_ = false;
  std::atomic<bool> is_dismissed_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<Channel> job_;
  bool is_job_new_ = false;
  std::exception_ptr failure_;
  RecoveryStatus status_;
};

}  // namespace shardlm
