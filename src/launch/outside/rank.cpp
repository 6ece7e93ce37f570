// The life of a rank that mpiexec or srun started.
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/host_name.h"
#include "comm/exchange.h"
#include "launch/hosts/network.h"
#include "launch/output.h"
#include "launch/outside/outside.h"
#include "launch/process/mpi_memory.h"
#include "launch/process/mpi_runtime.h"
#include "launch/process/mpiexec.h"
#include "launch/watch/heartbeat.h"
#include "launch/watch/monitor.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

// If a rank simply exited, the launcher would kill the rest and report their fate instead.
[[noreturn]] void report_and_abort(const Failure& failure) {
  report(failure);
  // An abort can overtake the message.
  std::this_thread::sleep_for(200ms);
  abort_job(failure.exit_code());
}

// With no supervisor, rank 0 runs the monitor, and the others notice if it is lost.
class WatchThreads {
 public:
  WatchThreads(Communicator& world, HostSettings settings)
      : world_(world), rank_(world.rank()), settings_(std::move(settings)) {}

  // Collective. `hosts` has each rank's, or an empty name if they all share one.
  void start(const Program& program, const std::vector<std::string>& hosts) {
    channel_ = rank_ == 0 ? admit_ranks(hosts.front()) : call_rank_0(hosts[rank_]);
    channel_->send({Kind::started, rank_});
    const pid_t first_process = all_gather_values(world_, getpid()).front();
    if (monitor_) monitor_thread_ = std::jthread([this] { run_monitor(); });
    heartbeat_thread_ = std::jthread([=, this, first = rank_name(0, hosts.front())] {
      const HeartbeatEnd end =
          run_heartbeat(*channel_, timeout(), rank_ != 0, [&](const Failure& failure) {
            announced_exit_code_ = failure.exit_code();
            program.fail_requests(failure.what());
          });
      if (end == HeartbeatEnd::closed) {
        end_without_monitor(unless_signalled(lost_rank(first, first_process)));
      }
      if (end == HeartbeatEnd::silent) end_without_monitor(silent_ranks({first}, timeout()));
    });
  }

  // Both of these return only if every rank is about to leave MPI in good order.
  void finish() {
    has_finished_ = true;
    channel_->send({Kind::finished});
    heartbeat_thread_.join();
  }

  void fail(const Failure& failure) {
    if (!heartbeat_thread_.joinable()) end_without_monitor(failure);
    channel_->send({Kind::failed, failure.exit_code(), failure.what()});
    const std::jthread deadline = start_deadline(3s, [&] { end_without_monitor(failure); });
    heartbeat_thread_.join();
  }

 private:
  std::chrono::milliseconds timeout() const { return settings_.host_timeout(); }

  std::vector<std::string> addresses() const {
    if (is_on_one_host(world_)) return {loopback_address};
    if (settings_.interface) return {find_interface(*settings_.interface).address};
    return own_addresses();
  }

  Channel admit_ranks(const std::string& own_host) {
    monitor_.emplace(Monitor::Settings{world_.size(), timeout(), !is_on_one_host(world_), true});
    auto [own_end, monitors_end] = channel_pair();
    monitor_->add({std::move(monitors_end), own_host, getpid()});
    TcpListener listener(addresses());
    std::string ticket = listener.ticket();
    broadcast_sequence(world_, ticket, 0);
    while (std::ssize(monitor_->peers()) < world_.size()) {
      if (std::optional<Caller> caller = listener.admit(1s)) monitor_->add(std::move(*caller));
    }
    return std::move(own_end);
  }

  Channel call_rank_0(const std::string& own_host) {
    std::string ticket;
    broadcast_sequence(world_, ticket, 0);
    return connect_tcp(ticket, own_host, getpid(), settings_.start_timeout() / 2);
  }

  void run_monitor() {
    try {
      monitor_->run();
    } catch (const Failure& failure) {
      if (has_finished_) abort_job(0);
      // Any other failure may have left a collective half done.
      if (!monitor_->have_all_refused()) {
        monitor_->announce(failure);
        report_and_abort(failure);
      }
      report(failure);
    }
    for (const Monitor::Peer& peer : monitor_->peers()) {
      peer.channel.send({Kind::dismissed});
    }
  }

  [[noreturn]] void end_without_monitor(const Failure& failure) {
    const std::scoped_lock only_once(ending_);
    if (has_finished_) abort_job(0);
    // Rank 0 speaks for all if it still can, and else rank 1, unless that is lost too.
    if (rank_ > 1 || announced_exit_code_ != 0) std::this_thread::sleep_for(2s);
    if (announced_exit_code_ != 0) abort_job(announced_exit_code_);
    report_and_abort(failure);
  }

  Communicator& world_;
  const int rank_;
  const HostSettings settings_;
  std::optional<Monitor> monitor_;
  std::optional<Channel> channel_;
  // All ranks have then done their work, so it is no failure if a host is lost.
  std::atomic<bool> has_finished_ = false;
  std::atomic<int> announced_exit_code_ = 0;
  std::mutex ending_;
  std::jthread monitor_thread_;
  std::jthread heartbeat_thread_;
};

void run_together(const Program& program, Communicator& world) {
  program.run_command(&world);
  flush_output();
  world.broadcast_when_ready({}, 0);
  world.barrier();
}

// MPI cannot tell who is missing, so every task that waits says so.
[[noreturn]] void give_up_start(Task task, double timeout_s) {
  const std::string own =
      fmt::format("task {} of {} on {}", task.index, task.count, own_host_name());
  report({exit_failure,
          task.index != 0
              ? own + " was waiting for the others"
              : fmt::format("the ranks did not start in {} s (--start-timeout). This is {}; any "
                            "task that does not report here never ran. {}",
                            timeout_s, own, network_advice)});
  unlink_mpi_memory(getpid());
  // The launcher may kill the others as soon as one exits.
  std::this_thread::sleep_for(1s);
  _exit(exit_failure);
}

// Returns each rank's host, or nothing if the job is refused and another task says why.
std::optional<std::vector<std::string>> join_tasks(const Program& program,
                                                   const std::vector<std::string>& arguments,
                                                   Task task) {
  try {
    if (const int joined = start_mpi(); joined != task.count) {
      throw InputError(
          "the launcher started {} tasks, but MPI joined {}. Use the mpiexec of the MPI that "
          "shardlm was built with, or give srun an --mpi that it speaks (pmi2 for MPICH, pmix for "
          "Open MPI)",
          task.count, joined);
    }
    return shake_hands(arguments, program.per_rank_flags);
  } catch (const InputError&) {
    finish_mpi(nullptr);
    if (task.speaks_for_all) throw;
  }
  // The launcher may kill the first task as soon as another exits.
  std::this_thread::sleep_for(1s);
  return std::nullopt;
}

}  // namespace

int run_outside_rank(const Program& program, const std::vector<std::string>& arguments, Task task) {
  if (task.count == 1) {
    if (program.parse(arguments)) run_together(program, *single_communicator());
    return 0;
  }
  if (task.index != 0) {
    silence(STDIN_FILENO);
    silence(STDOUT_FILENO);
  }
  // The settings bear on how MPI starts, but an error in them has to wait until it has.
  HostSettings settings;
  std::exception_ptr early_error;
  try {
    const std::optional<HostSettings> parsed = program.parse(arguments);
    if (!parsed) return 0;
    settings = *parsed;
    if (settings.interface) use_interface(*settings.interface);
  } catch (...) {
    early_error = std::current_exception();
  }
  if (task.has_one_host) keep_rank_off_the_network();
  std::jthread deadline = start_deadline(settings.start_timeout(),
                                         [&] { give_up_start(task, settings.start_timeout_s); });
  std::optional<std::vector<std::string>> hosts = join_tasks(program, arguments, task);
  if (!hosts) return exit_bad_input;
  std::unique_ptr<Communicator> world = open_world();
  const std::string own_host = world->host_of(world->rank()) != 0 ? (*hosts)[world->rank()] : "";
  if (is_on_one_host(*world)) std::ranges::fill(*hosts, "");

  WatchThreads watch(*world, early_error ? HostSettings{} : settings);
  try {
    watch.start(program, *hosts);
    deadline = {};
    if (early_error) std::rethrow_exception(early_error);
    run_together(program, *world);
  } catch (...) {
    watch.fail(program.reword(current_failure(world->rank(), own_host)));
    finish_mpi(std::move(world));
    return exit_bad_input;
  }
  deadline = start_deadline(settings.host_timeout(), [] { abort_job(0); });
  watch.finish();
  finish_mpi(std::move(world));
  return 0;
}

}  // namespace shardlm
