// Our own launcher. The process that the user started runs mpiexec and the job's monitor, and
// passes on its signals.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/memory.h"
#include "launch/hosts/network.h"
#include "launch/hosts/relay.h"
#include "launch/hosts/ssh.h"
#include "launch/launch.h"
#include "launch/output.h"
#include "launch/process/mpi_runtime.h"
#include "launch/process/mpiexec.h"
#include "launch/signals.h"
#include "launch/terminal.h"
#include "launch/watch/monitor.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

class Supervisor {
 public:
  // `hosts` is empty without --hosts. The others can reach this one at `own_address`.
  Supervisor(const JobRequest& request, std::vector<HostShare> hosts, std::string own_address)
      : request_(request),
        hosts_(std::move(hosts)),
        own_address_(std::move(own_address)),
        mpiexec_(job_invocation()) {}

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // The ranks on other hosts end when their channels close.
  ~Supervisor() {
    // A rank that has yet to connect ends when it finds nobody here.
    local_listener_.reset();
    tcp_listener_.reset();
    signal_local_ranks(SIGSTOP);
    for (const Monitor::Peer& peer : monitor_.peers()) {
      if (peer.is_local && !peer.rank && peer.channel.is_intact()) unlink_mpi_memory(peer.process);
    }
    signal_local_ranks(SIGKILL);
  }

  std::string run() {
    std::string result;
    try {
      result = watch();
    } catch (const Failure& failure) {
      if (failure.exit_code() == exit_failure || failure.exit_code() == exit_bad_input) {
        monitor_.announce(failure);
      }
      throw;
    }
    // The ranks may have had a SIGTERM before our own arrives.
    if (request_.passes_on_sigterm) defer_termination();
    // The work is done, so it is no failure if MPI is slow to shut down.
    mpiexec_.wait_for_end(5s);
    return result;
  }

 private:
  bool spans_hosts() const { return hosts_.size() > 1; }

  Invocation job_invocation() {
    if (!spans_hosts()) return local_job(request_, local_listener_->address());
    tcp_listener_.emplace(std::vector{own_address_});
    plan_ = relay_plan(request_.settings, local_listener_->address(), tcp_listener_->ticket());
    return relayed_job(request_, hosts_, own_address_, plan_);
  }

  std::string watch() {
    monitor_.add_source(signals_.descriptor(), [this] { on_signal(signals_.take()); });
    monitor_.add_source(local_listener_->descriptor(), [this] {
      welcome(local_listener_->admit(spans_hosts() ? hosts_.front().name : ""));
    });
    if (tcp_listener_) {
      monitor_.add_source(tcp_listener_->descriptor(), [this] { welcome(tcp_listener_->admit()); });
    }
    try {
      return monitor_.run([this] { check_job(); });
    } catch (const StartFailure& failure) {
      // What the rank printed reaches us by way of mpiexec.
      mpiexec_.wait_for_end(1s);
      fail_with_output(failure.what());
    }
  }

  void welcome(std::optional<Caller> caller) {
    if (!caller) return;
    const Monitor::Peer& peer = monitor_.add(std::move(*caller));
    if (peer.is_relay()) return;
    peer.channel.send({Kind::arguments, request_.ranks, join_fields(request_.arguments)});
    peer.channel.send({Kind::note, 0, request_.note});
  }

  void check_job() {
    const bool has_started = monitor_.have_all_started();
    // A rank's last report explains more, so the monitor has one more look after mpiexec's end.
    if (std::exchange(has_mpiexec_ended_, mpiexec_.has_ended())) {
      fail_with_output(has_started ? "mpiexec was killed" : "the ranks could not start");
    }
    if (has_started) {
      tcp_listener_.reset();
      if (is_rank_0_silent()) restore_interrupt_key();
    } else if (monitor_.now() > request_.settings.start_timeout()) {
      fail_with_output(fmt::format("the ranks did not start in {} s (--start-timeout){}",
                                   request_.settings.start_timeout_s, explain_stalled_start()));
    }
  }

  // Long before it is given up. It then reads no keys, so Ctrl-C would do nothing.
  bool is_rank_0_silent() {
    const auto lately = monitor_.now() - 4 * heartbeat_interval(request_.settings.host_timeout());
    return std::ranges::any_of(monitor_.peers(), [&](const Monitor::Peer& peer) {
      return peer.rank == 0 && peer.last_heard < lately;
    });
  }

  std::string explain_stalled_start() {
    if (!spans_hosts()) return "";
    const auto lately = monitor_.now() - 4 * heartbeat_interval(request_.settings.host_timeout());
    std::vector<std::string> reported;
    std::vector<std::string> missing;
    for (const HostShare& host : hosts_) {
      const auto is_waiting = [&](const Monitor::Peer& peer) {
        return peer.host == host.name && !peer.is_relay() && peer.last_heard > lately;
      };
      const bool is_whole = std::ranges::count_if(monitor_.peers(), is_waiting) == host.ranks;
      (is_whole ? reported : missing).push_back(host.name);
    }
    if (missing.empty()) {
      return fmt::format(". All hosts reported, but MPI could not connect them. {}",
                         network_advice);
    }
    return fmt::format(". Reported: {}. Missing: {}, which must be able to connect to {}. {}",
                       fmt::join(reported, ", "), fmt::join(missing, ", "), own_address_,
                       network_advice);
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) {
      has_mpiexec_ended_ = mpiexec_.has_ended();
    } else if (signal == SIGWINCH) {
      signal_local_ranks(SIGWINCH);
    } else if (signal == SIGTSTP) {
      signal_local_ranks(SIGSTOP);
      monitor_.tell_remote_ranks(Kind::suspend);
      suspend_self();
      monitor_.tell_remote_ranks(Kind::resume);
      signal_local_ranks(SIGCONT);
    } else if (request_.passes_on_sigterm && monitor_.have_all_started() && defer_queued(signal)) {
      signal_local_ranks(SIGTERM);
      monitor_.tell_remote_ranks(Kind::terminate);
    } else {
      fail_for_signal(signal);
    }
  }

  [[noreturn]] void fail_with_output(const std::string& what) const {
    const std::string output = mpiexec_.output_summary();
    throw Failure(exit_failure, output.empty() ? what : fmt::format("{}: {}", what, output));
  }

  // A rank whose channel has closed is gone, and its number may be another process's by now.
  void signal_local_ranks(int signal) const {
    for (const Monitor::Peer& peer : monitor_.peers()) {
      if (peer.is_local && peer.process > 0 && peer.channel.is_intact()) kill(peer.process, signal);
    }
  }

  const JobRequest& request_;
  const std::vector<HostShare> hosts_;
  const std::string own_address_;
  SignalQueue signals_;
  std::optional<LocalListener> local_listener_{std::in_place};
  std::optional<TcpListener> tcp_listener_;
  Descriptor plan_;
  ChildProcess mpiexec_;
  // After mpiexec, so that the channels close before we wait for it.
  Monitor monitor_{{request_.ranks, request_.settings.host_timeout(), spans_hosts()}};
  bool has_mpiexec_ended_ = false;
};

// The ranks check that the model fits, but must first get that far without being killed.
void check_room_for(int ranks) {
  constexpr int64_t least_rank_bytes = 24 * mebibyte;
  const MemoryBudget budget = host_memory_budget();
  if (ranks * least_rank_bytes <= budget.available_bytes) return;
  throw InputError(
      "not enough memory for {} ranks: {} allows {} MiB more, in which at most {} would fit, with "
      "no model",
      ranks, budget.limited_by, budget.available_bytes / mebibyte,
      budget.available_bytes / least_rank_bytes);
}

}  // namespace

std::string supervise_job(const JobRequest& request) {
  const std::vector<HostShare> hosts = request.settings.deal(request.ranks);
  check_room_for(hosts.empty() ? request.ranks : hosts.front().ranks);
  const std::string own_address = hosts.empty() ? "" : check_hosts(request.settings, hosts);
  flush_output();
  return Supervisor(request, hosts, own_address).run();
}

}  // namespace shardlm
