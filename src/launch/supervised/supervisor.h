// Our own launcher, for one job. The process that the user started runs mpiexec and the job's
// monitor, and passes on its signals.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launch/launch.h"
#include "launch/process/child_process.h"
#include "launch/process/mpi_memory.h"
#include "launch/signals.h"
#include "launch/watch/monitor.h"

namespace shardlm {

struct JobHosts {
  // Empty without --hosts.
  std::vector<HostShare> shares;
  // Where the others can reach this one.
  std::string own_address;
};

// Throws InputError unless the request's ranks can be started.
JobHosts find_job_hosts(const JobRequest& request);

class Supervisor {
 public:
  // For a job that another may follow.
  struct Sequel {
    Message history;
    // For rank 0, if this process leads the work. SIGTERM is then the leader's affair.
    std::optional<Channel> leader;
    // Gets what rank 0 says through its RankLink.
    std::function<void(const Message&)> on_report;
    // About once a heartbeat, and when `wakeup` can be read. What it throws ends the job.
    std::function<void(Supervisor&)> on_idle;
    int wakeup = -1;
  };

  struct Launcher {
    // The relays find it by its number, which no later plan may have while they might.
    Descriptor plan;
    MpiMemorySweep sweep;
    std::optional<ChildProcess> mpiexec;
  };

  Supervisor(const JobRequest& request, JobHosts hosts, const SignalQueue& signals,
             std::optional<Sequel> sequel = std::nullopt);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  // The ranks on other hosts end when their channels close.
  ~Supervisor() { kill_local_ranks(); }

  // Returns what rank 0 returned, or throws the first Failure.
  std::string run();

  bool have_all_started() const { return monitor_.have_all_started(); }
  void want_regroup(bool is_wanted) const;

  // After a Failure: what was lost, which may be unknown. Nothing if a new job would fare no
  // better.
  std::optional<std::vector<Loss>> find_losses();
  // Ends the ranks, and waits until those that can be reached have given back their memory. The
  // launcher may take seconds to follow, which its destructor waits for.
  std::unique_ptr<Launcher> disband();

 private:
  bool spans_hosts() const { return hosts_.shares.size() > 1; }
  bool has_leader() const { return sequel_ && sequel_->leader; }
  ChildProcess& mpiexec() const { return *launcher_->mpiexec; }

  Invocation job_invocation();
  std::string watch();
  void welcome(std::optional<Caller> caller);
  void check_job();
  bool is_rank_0_silent();
  [[noreturn]] void fail_stalled_start();
  void on_signal(int signal);
  bool defers(int signal) const;
  [[noreturn]] void fail_with_output(const std::string& what) const;
  void signal_local_ranks(int signal) const;
  void kill_local_ranks();

  const JobRequest& request_;
  const JobHosts hosts_;
  const SignalQueue& signals_;
  const std::optional<Sequel> sequel_;
  std::optional<LocalListener> local_listener_{std::in_place};
  std::optional<TcpListener> tcp_listener_;
  std::unique_ptr<Launcher> launcher_ = std::make_unique<Launcher>();
  // After mpiexec, so that the channels close before we wait for it.
  Monitor monitor_;
  bool has_mpiexec_ended_ = false;
};

}  // namespace shardlm
