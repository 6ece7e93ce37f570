#include "launch/supervisor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <csignal>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/memory.h"
#include "launch/awake_clock.h"
#include "launch/faults.h"
#include "launch/gate.h"
#include "launch/launch.h"
#include "launch/mpi_launcher.h"
#include "launch/mpi_runtime.h"
#include "launch/output.h"
#include "launch/relay.h"
#include "launch/signals.h"
#include "launch/ssh.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

// For rank 0 to tell a server's clients that the job is ending.
constexpr auto farewell_time = 2s;

// A rank, or another host's relay or agent.
struct Peer {
  Line line;
  // Empty if the job has one host.
  std::string host;
  bool is_local = false;
  pid_t process = 0;
  std::chrono::milliseconds last_heard{};
  // Known once MPI has started.
  std::optional<int> rank;
  bool has_finished = false;
  bool is_suspended = false;

  bool is_agent() const { return !is_local && process == agent_number; }
};

class Supervisor {
 public:
  explicit Supervisor(const JobPlan& request)
      : request_(request), ranks_(request.orders.ranks), job_(job_invocation()) {}

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // The ranks on other hosts end when their lines close.
  ~Supervisor() {
    // A rank that has yet to connect ends when it finds nobody here.
    listener_.reset();
    gate_.reset();
    signal_local_ranks(SIGSTOP);
    for (const Peer& peer : std::views::values(peers_)) {
      if (peer.is_local && !peer.rank && peer.line.is_intact()) unlink_mpi_memory(peer.process);
    }
    signal_local_ranks(SIGKILL);
  }

  std::string run() {
    poller_.add(signals_.descriptor());
    poller_.add(listener_->descriptor());
    if (gate_) poller_.add(gate_->descriptor());
    try {
      while (finished_ < ranks_) {
        on_ready(next_ready());
      }
    } catch (const Failure& failure) {
      if (failure.exit_code() == exit_failure || failure.exit_code() == exit_bad_input) {
        say_farewell(failure.what());
      }
      throw;
    }
    // The ranks may have had a SIGTERM before our own arrives.
    if (request_.passes_on_sigterm) defer_termination();
    // The work is done, so it is no failure if MPI is slow to shut down.
    job_.wait_for_end(5s);
    return result_;
  }

 private:
  bool spans_hosts() const { return request_.hosts.size() > 1; }

  Invocation job_invocation() {
    if (!spans_hosts()) {
      return local_job(ranks_, listener_->address(), request_.orders.arguments.front());
    }
    gate_.emplace(std::vector{request_.own_address});
    return relayed_.emplace(request_, listener_->address(), gate_->ticket()).mpiexec();
  }

  // What is waiting to be read comes first: a rank's last report explains more than mpiexec's end,
  // and a rank is not silent just because we were slow to listen.
  int next_ready() {
    while (true) {
      const bool has_job_ended = job_.has_ended();
      if (const std::optional<int> ready = poller_.next_ready()) return *ready;
      if (has_job_ended) {
        fail_with_output(started_ < ranks_ ? "the ranks could not start" : "mpiexec was killed");
      }
      check_deadlines();
      if (const std::optional<int> ready = poller_.next_ready(tick_)) return *ready;
    }
  }

  void check_deadlines() {
    const HostSettings& flags = request_.flags;
    if (started_ < ranks_ && clock_.now() > flags.start_timeout()) {
      fail_with_output(fmt::format("the ranks did not start in {} s (--start-timeout){}",
                                   flags.start_timeout_s, explain_stalled_start()));
    }
    if (!silent_for(flags.host_timeout()).empty()) {
      throw silent_ranks(silent_for(flags.host_timeout() * 3 / 4), flags.host_timeout_s);
    }
    // The first `resume` may have come just before the rank stopped itself.
    for (const Peer& peer : std::views::values(peers_)) {
      if (peer.is_suspended && clock_.now() - peer.last_heard > tick_)
        peer.line.send({Kind::resume});
    }
  }

  std::vector<std::string> silent_for(std::chrono::milliseconds time) {
    const std::chrono::milliseconds now = clock_.now();
    std::map<int, std::string> names;
    for (const Peer& peer : std::views::values(peers_)) {
      if (!peer.rank || peer.has_finished || now - peer.last_heard <= time) continue;
      names[*peer.rank] = rank_name(*peer.rank, peer.host);
    }
    const auto in_order = std::views::values(names);
    return {in_order.begin(), in_order.end()};
  }

  std::string explain_stalled_start() {
    if (!spans_hosts()) return "";
    std::vector<std::string> reported;
    std::vector<std::string> missing;
    for (const HostShare& host : request_.hosts) {
      const auto is_waiting = [&](const Peer& peer) {
        const bool is_alive = clock_.now() - peer.last_heard < 4 * tick_;
        return peer.host == host.name && !peer.is_agent() && is_alive;
      };
      const bool is_whole =
          std::ranges::count_if(std::views::values(peers_), is_waiting) == host.ranks;
      (is_whole ? reported : missing).push_back(host.name);
    }
    if (missing.empty()) {
      return fmt::format(". All hosts reported, but MPI could not connect them. {}",
                         network_advice);
    }
    return fmt::format(". Reported: {}. Missing: {}, which must be able to connect to {}. {}",
                       fmt::join(reported, ", "), fmt::join(missing, ", "), request_.own_address,
                       network_advice);
  }

  void on_ready(int ready) {
    if (ready == signals_.descriptor()) {
      on_signal(signals_.take());
    } else if (ready == listener_->descriptor()) {
      if (std::optional<Line> line = listener_->accept_rank()) {
        const pid_t process = peer_process(*line);
        enlist({std::move(*line), spans_hosts() ? request_.hosts.front().name : "", true, process});
      }
    } else if (gate_ && ready == gate_->descriptor()) {
      if (std::optional<Visitor> visitor = gate_->admit()) {
        enlist({std::move(visitor->line), visitor->host, false, visitor->number});
      }
    } else {
      on_news(peers_.at(ready));
    }
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) return;
    if (signal == SIGWINCH) {
      signal_local_ranks(SIGWINCH);
    } else if (signal == SIGTSTP) {
      signal_local_ranks(SIGSTOP);
      tell_remote_ranks(Kind::suspend);
      suspend_self();
      tell_remote_ranks(Kind::resume);
      signal_local_ranks(SIGCONT);
    } else if (request_.passes_on_sigterm && started_ == ranks_ && defer_queued(signal)) {
      has_passed_on_sigterm_ = true;
      signal_local_ranks(SIGTERM);
      tell_remote_ranks(Kind::terminate);
    } else {
      fail_for_signal(signal);
    }
  }

  void enlist(Peer peer) {
    const int descriptor = peer.line.descriptor();
    poller_.add(descriptor);
    peer.line.limit_sending(request_.flags.host_timeout());
    if (!peer.is_agent()) peer.line.send(request_.orders.message());
    peer.last_heard = clock_.now();
    peers_.emplace(descriptor, std::move(peer));
  }

  void on_news(Peer& peer) {
    if (!peer.line.read_some()) {
      on_end(peer);
      return;
    }
    peer.last_heard = clock_.now();
    while (const std::optional<Message> message = peer.line.next()) {
      on_message(peer, *message);
    }
  }

  void on_message(Peer& peer, const Message& message) {
    if (message.kind == Kind::started) {
      peer.rank = message.number;
      if (++started_ == ranks_) gate_.reset();
    } else if (message.kind == Kind::log) {
      print_log(fmt::format("{}: {}\n", peer.host, message.text));
    } else if (message.kind == Kind::resume) {
      peer.is_suspended = false;
    } else if (message.kind == Kind::finished) {
      if (peer.rank == 0) result_ = message.text;
      peer.has_finished = true;
      ++finished_;
    } else if (message.kind == Kind::failed) {
      if (message.number == exit_failure) blame_another_if_due();
      throw Failure(message.number, message.text);
    }
  }

  // MPI may fail on a healthy rank because it has noticed a fault before we did.
  void blame_another_if_due() {
    if (!spans_hosts()) return;
    const auto deadline = clock_.now() + 200ms;
    while (clock_.now() < deadline) {
      const auto found = peers_.find(poller_.next_ready(10ms).value_or(-1));
      if (found == peers_.end()) continue;
      Peer& peer = found->second;
      peer.last_heard = clock_.now();
      if (!peer.line.read_some()) on_end(peer);
    }
    const std::vector<std::string> silent = silent_for(5 * tick_);
    if (!silent.empty()) throw silent_ranks(silent, in_seconds(5 * tick_));
  }

  void on_end(const Peer& ended) {
    const Peer peer = std::move(peers_.extract(ended.line.descriptor()).mapped());
    if (peer.has_finished || peer.is_agent()) return;
    // It had nothing to save yet.
    if (has_passed_on_sigterm_) throw Failure(exit_code_of_signal(termination_signal()), "");
    if (peer.rank) throw killed_rank(rank_name(*peer.rank, peer.host), peer.process);
    // What the rank printed reaches us by way of mpiexec.
    job_.wait_for_end(1s);
    fail_with_output(fmt::format("a rank{}{} ended while MPI was starting",
                                 spans_hosts() ? " on " : "", peer.host));
  }

  // The message wakes a frozen rank 0, too.
  void say_farewell(const std::string& reason) {
    for (Peer& peer : std::views::values(peers_)) {
      if (peer.rank != 0) continue;
      peer.line.send({Kind::ending, 0, reason});
      const auto deadline = std::chrono::steady_clock::now() + farewell_time;
      while (peer.line.is_intact() && std::chrono::steady_clock::now() < deadline) {
        const std::optional<Message> answer = peer.line.receive(100ms);
        if (answer && answer->kind == Kind::ending) return;
      }
    }
  }

  [[noreturn]] void fail_with_output(const std::string& what) const {
    const std::string output = job_.output_summary();
    throw Failure(exit_failure, output.empty() ? what : fmt::format("{}: {}", what, output));
  }

  // A rank whose lifeline has closed is gone, and its number may be another process's by now.
  void signal_local_ranks(int signal) const {
    for (const Peer& peer : std::views::values(peers_)) {
      if (peer.is_local && peer.process > 0 && peer.line.is_intact()) kill(peer.process, signal);
    }
  }

  void tell_remote_ranks(Kind kind) {
    for (Peer& peer : std::views::values(peers_)) {
      if (peer.is_local || peer.is_agent()) continue;
      peer.line.send({kind});
      if (kind == Kind::suspend) peer.is_suspended = true;
    }
  }

  const JobPlan& request_;
  const int ranks_;
  const std::chrono::milliseconds tick_ = beat_interval(request_.flags.host_timeout());
  AwakeClock clock_{tick_};
  SignalQueue signals_;
  Poller poller_;
  std::optional<LifelineListener> listener_{std::in_place};
  std::optional<Gate> gate_;
  std::optional<RelayedJob> relayed_;
  ChildProcess job_;
  // By their lines' descriptors.
  std::map<int, Peer> peers_;
  std::string result_;
  int started_ = 0;
  int finished_ = 0;
  bool has_passed_on_sigterm_ = false;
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
  JobPlan plan{.orders = {request.ranks, request.arguments, request.note},
               .flags = request.settings,
               .hosts = request.settings.deal(request.ranks),
               .passes_on_sigterm = request.passes_on_sigterm};
  check_room_for(plan.hosts.empty() ? request.ranks : plan.hosts.front().ranks);
  if (!plan.hosts.empty()) plan.own_address = check_hosts(plan.flags, plan.hosts);
  flush_output();
  return Supervisor(plan).run();
}

}  // namespace shardlm
