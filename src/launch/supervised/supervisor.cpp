#include "launch/supervised/supervisor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <csignal>
#include <utility>

#include "base/error.h"
#include "base/memory.h"
#include "launch/hosts/network.h"
#include "launch/hosts/relay.h"
#include "launch/hosts/ssh.h"
#include "launch/output.h"
#include "launch/process/mpiexec.h"
#include "launch/terminal.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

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

JobHosts find_job_hosts(const JobRequest& request) {
  const std::vector<HostShare> hosts = request.settings.deal(request.ranks);
  check_room_for(hosts.empty() ? request.ranks : hosts.front().ranks);
  JobHosts found{hosts, hosts.empty() ? "" : check_hosts(request.settings, hosts)};
  flush_output();
  return found;
}

std::string supervise_job(const JobRequest& request) {
  JobHosts hosts = find_job_hosts(request);
  const SignalQueue signals;
  return Supervisor(request, std::move(hosts), signals).run();
}

Supervisor::Supervisor(const JobRequest& request, JobHosts hosts, const SignalQueue& signals,
                       std::optional<Sequel> sequel)
    : request_(request),
      hosts_(std::move(hosts)),
      signals_(signals),
      sequel_(std::move(sequel)),
      monitor_({.ranks = request.ranks,
                .timeout = request.settings.host_timeout(),
                .spans_hosts = spans_hosts(),
                .on_report = sequel_ ? sequel_->on_report : nullptr}) {
  launcher_->mpiexec.emplace(job_invocation());
}

std::string Supervisor::run() {
  std::string result;
  try {
    result = watch();
  } catch (const Failure& failure) {
    const bool is_error =
        failure.exit_code() == exit_failure || failure.exit_code() == exit_bad_input;
    // With a sequel, rank 0 has no clients.
    if (is_error && !sequel_) monitor_.announce(failure);
    throw;
  }
  // The ranks may have had a SIGTERM before our own arrives.
  if (request_.passes_on_sigterm && !has_leader()) defer_termination();
  // The work is done, so it is no failure if MPI is slow to shut down.
  mpiexec().wait_for_end(5s);
  return result;
}

void Supervisor::want_regroup(bool is_wanted) const {
  for (const Monitor::Peer& peer : monitor_.peers()) {
    if (peer.rank == 0) peer.channel.send({Kind::regroup, is_wanted ? 1 : 0});
  }
}

std::optional<std::vector<Loss>> Supervisor::find_losses() {
  if (!monitor_.losses()) return std::nullopt;
  // Ranks do not outlive their launcher, through no fault of their own.
  if (request_.ranks > 1 && mpiexec().exit_code() == exit_code_of_signal(SIGKILL))
    return std::vector<Loss>();
  return monitor_.losses();
}

std::unique_ptr<Supervisor::Launcher> Supervisor::disband() {
  kill_local_ranks();
  monitor_.wait_for_ends();
  return std::move(launcher_);
}

Invocation Supervisor::job_invocation() {
  if (!spans_hosts()) return local_job(request_, local_listener_->address());
  tcp_listener_.emplace(std::vector{hosts_.own_address});
  launcher_->plan =
      relay_plan(request_.settings, local_listener_->address(), tcp_listener_->ticket());
  return relayed_job(request_, hosts_.shares, hosts_.own_address, launcher_->plan);
}

std::string Supervisor::watch() {
  monitor_.add_source(signals_.descriptor(), [this] { on_signal(signals_.take()); });
  monitor_.add_source(local_listener_->descriptor(), [this] {
    welcome(local_listener_->admit(spans_hosts() ? hosts_.shares.front().name : "",
                                   has_leader() ? &*sequel_->leader : nullptr));
  });
  if (tcp_listener_) {
    monitor_.add_source(tcp_listener_->descriptor(), [this] { welcome(tcp_listener_->admit()); });
  }
  if (sequel_) monitor_.add_source(sequel_->wakeup, [this] { sequel_->on_idle(*this); });
  try {
    return monitor_.run([this] { check_job(); });
  } catch (const StartFailure& failure) {
    // What the rank printed reaches us by way of mpiexec.
    mpiexec().wait_for_end(1s);
    fail_with_output(failure.what());
  }
}

void Supervisor::welcome(std::optional<Caller> caller) {
  if (!caller) return;
  const Monitor::Peer& peer = monitor_.add(std::move(*caller));
  if (peer.is_relay()) return;
  peer.channel.send({Kind::arguments, request_.ranks, join_fields(request_.arguments)});
  if (sequel_) peer.channel.send(sequel_->history);
  peer.channel.send({Kind::note, 0, request_.note});
}

void Supervisor::check_job() {
  const bool has_started = monitor_.have_all_started();
  // A rank's last report explains more, so the monitor has one more look after mpiexec's end.
  if (std::exchange(has_mpiexec_ended_, mpiexec().has_ended())) {
    monitor_.blame_nobody();
    fail_with_output(has_started ? "mpiexec was killed" : "the ranks could not start");
  }
  if (has_started) {
    tcp_listener_.reset();
    if (is_rank_0_silent()) restore_interrupt_key();
  } else if (monitor_.now() > request_.settings.start_timeout()) {
    fail_stalled_start();
  }
  if (sequel_) sequel_->on_idle(*this);
}

// Long before it is given up. It then reads no keys, so Ctrl-C would do nothing.
bool Supervisor::is_rank_0_silent() {
  const auto lately = monitor_.now() - 4 * heartbeat_interval(request_.settings.host_timeout());
  return std::ranges::any_of(monitor_.peers(), [&](const Monitor::Peer& peer) {
    return peer.rank == 0 && peer.last_heard < lately;
  });
}

void Supervisor::fail_stalled_start() {
  const std::string stalled = fmt::format("the ranks did not start in {} s (--start-timeout)",
                                          request_.settings.start_timeout_s);
  monitor_.blame_nobody();
  if (!spans_hosts()) fail_with_output(stalled);
  const auto lately = monitor_.now() - 4 * heartbeat_interval(request_.settings.host_timeout());
  std::vector<std::string> reported;
  std::vector<std::string> missing;
  for (const HostShare& host : hosts_.shares) {
    const auto is_waiting = [&](const Monitor::Peer& peer) {
      return peer.host == host.name && !peer.is_relay() && peer.last_heard > lately;
    };
    const bool is_whole = std::ranges::count_if(monitor_.peers(), is_waiting) == host.ranks;
    (is_whole ? reported : missing).push_back(host.name);
    if (!is_whole) monitor_.blame({.host = host.name, .is_whole_host = true});
  }
  if (missing.empty()) {
    fail_with_output(fmt::format("{}. All hosts reported, but MPI could not connect them. {}",
                                 stalled, network_advice));
  }
  fail_with_output(fmt::format(
      "{}. Reported: {}. Missing: {}, which must be able to connect to {}. {}", stalled,
      fmt::join(reported, ", "), fmt::join(missing, ", "), hosts_.own_address, network_advice));
}

void Supervisor::on_signal(int signal) {
  if (signal == SIGCHLD) {
    has_mpiexec_ended_ = mpiexec().has_ended();
  } else if (signal == SIGWINCH) {
    signal_local_ranks(SIGWINCH);
  } else if (signal == SIGTSTP) {
    signal_local_ranks(SIGSTOP);
    monitor_.tell_remote_ranks(Kind::suspend);
    suspend_self();
    monitor_.tell_remote_ranks(Kind::resume);
    signal_local_ranks(SIGCONT);
  } else if (!defers(signal)) {
    fail_for_signal(signal);
  } else if (!has_leader()) {
    signal_local_ranks(SIGTERM);
    monitor_.tell_remote_ranks(Kind::terminate);
  }
}

bool Supervisor::defers(int signal) const {
  const bool has_work_to_save =
      has_leader() ? is_termination_deferred() : request_.passes_on_sigterm && have_all_started();
  return has_work_to_save && defer_queued(signal);
}

void Supervisor::fail_with_output(const std::string& what) const {
  const std::string output = mpiexec().output_summary();
  throw Failure(exit_failure, output.empty() ? what : fmt::format("{}: {}", what, output));
}

// A rank whose channel has closed is gone, and its number may be another process's by now.
void Supervisor::signal_local_ranks(int signal) const {
  for (const Monitor::Peer& peer : monitor_.peers()) {
    if (peer.is_local && peer.process > 0 && peer.channel.is_intact()) kill(peer.process, signal);
  }
}

void Supervisor::kill_local_ranks() {
  // A rank that has yet to connect ends when it finds nobody here.
  local_listener_.reset();
  tcp_listener_.reset();
  signal_local_ranks(SIGSTOP);
  for (const Monitor::Peer& peer : monitor_.peers()) {
    if (peer.is_local && !peer.rank && peer.channel.is_intact()) unlink_mpi_memory(peer.process);
  }
  signal_local_ranks(SIGKILL);
}

}  // namespace shardlm
