#include "launch/watchdog.h"

#include <mpi.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <ranges>
#include <utility>

#include "comm/exchange.h"
#include "launch/deadline.h"
#include "launch/faults.h"
#include "launch/gate.h"
#include "launch/mpi_runtime.h"
#include "launch/network.h"
#include "launch/signals.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

// Hydra's proxy on a host that is cut off would wait for mpiexec until TCP gives up.
void end_stranded_proxy() {
  const pid_t parent = getppid();
  std::error_code unknown;
  const auto program = std::filesystem::read_symlink(fmt::format("/proc/{}/exe", parent), unknown);
  if (program.filename() == "hydra_pmi_proxy") kill(parent, SIGKILL);
}

std::vector<std::string> addresses_for(const Communicator& world, const HostSettings& flags) {
  if (is_on_one_host(world)) return {loopback_address};
  if (flags.interface) return {find_interface(*flags.interface).address};
  return own_addresses();
}

}  // namespace

void abort_job(int exit_code) {
  silence(STDERR_FILENO);
  unlink_mpi_memory(getpid());
  // The launcher may be out of reach.
  const Deadline deadline(1s, [exit_code] {
    end_stranded_proxy();
    _exit(exit_code);
  });
  MPI_Abort(MPI_COMM_WORLD, exit_code);
  _exit(exit_code);
}

Watchdog::Watchdog(Communicator& world, std::vector<std::string> hosts, const HostSettings& flags,
                   std::function<void(const std::string&)> fail_requests)
    : rank_(world.rank()),
      hosts_(std::move(hosts)),
      timeout_(flags.host_timeout()),
      fail_requests_(std::move(fail_requests)) {
  if (rank_ == 0) {
    admit_ranks(world, flags);
  } else {
    std::string ticket;
    broadcast_sequence(world, ticket, 0);
    add(call_gate(ticket, hosts_[rank_], rank_, flags.start_timeout() / 2), 0);
  }
  const std::vector<int> processes = all_gather_values(world, getpid());
  for (Peer& peer : std::views::values(peers_)) {
    peer.process = processes[peer.rank];
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Watchdog::admit_ranks(Communicator& world, const HostSettings& flags) {
  Gate gate(addresses_for(world, flags));
  std::string ticket = gate.ticket();
  broadcast_sequence(world, ticket, 0);
  while (std::ssize(peers_) < world.size() - 1) {
    if (std::optional<Visitor> visitor = gate.admit(1s)) {
      add(std::move(visitor->line), visitor->number);
    }
  }
}

void Watchdog::add(Line line, int rank) {
  const int descriptor = line.descriptor();
  poller_.add(descriptor);
  line.limit_sending(beat_interval(timeout_));
  peers_.emplace(descriptor, Peer{std::move(line), rank});
}

void Watchdog::announce(const Failure& failure) {
  // MPI may fail on a healthy rank because it has noticed a fault before we did.
  if (failure.exit_code() == exit_failure) std::this_thread::sleep_for(200ms);
  if (has_lost_peer_) thread_.join();
  announced_exit_code_ = failure.exit_code();
  tell_all({Kind::failed, failure.exit_code(), failure.what()});
}

void Watchdog::retire() {
  is_retired_ = true;
  tell_all({Kind::finished});
}

void Watchdog::watch(const std::stop_token& stop) {
  const std::chrono::milliseconds tick = beat_interval(timeout_);
  // Hanging up ends the wait below.
  const std::stop_callback wake(stop, [this] {
    for (const int descriptor : std::views::keys(peers_)) {
      shutdown(descriptor, SHUT_RD);
    }
  });
  AwakeClock clock(tick);
  std::chrono::milliseconds next_beat{};
  while (!is_retired_) {
    if (clock.now() >= next_beat) {
      next_beat = clock.now() + tick;
      for (const Peer& peer : std::views::values(peers_)) {
        peer.line.send_beat();
      }
    }
    std::optional<int> ready = poller_.next_ready();
    if (!ready) {
      check_silence(clock.now());
      ready = poller_.next_ready(std::max(next_beat - clock.now(), 0ms));
    }
    if (stop.stop_requested() || is_retired_) return;
    if (!ready) continue;
    peers_.at(*ready).last_heard = clock.now();
    on_news(peers_.at(*ready));
  }
}

void Watchdog::on_news(Peer& peer) {
  if (!peer.line.read_some()) {
    poller_.remove(peer.line.descriptor());
    if (peer.has_finished) return;
    const Failure failure = killed_rank(rank_name(peer.rank, hosts_[peer.rank]), peer.process);
    has_lost_peer_ = true;
    if (announced_exit_code_ == 0) fail_requests_(failure.what());
    // A signal for the whole job may have reached that rank first.
    std::this_thread::sleep_for(announced_exit_code_ == 0 ? 100ms : 1s);
    if (is_termination_requested()) abort_job(exit_code_of_signal(termination_signal()));
    end_job(failure);
  }
  while (const std::optional<Message> message = peer.line.next()) {
    if (message->kind == Kind::finished) peer.has_finished = true;
    if (message->kind != Kind::failed || announced_exit_code_ != 0) continue;
    announced_exit_code_ = message->number;
    if (rank_ != 0) continue;
    tell_all(*message);
    fail_requests_(message->text);
  }
}

void Watchdog::check_silence(std::chrono::milliseconds now) {
  std::map<int, std::string> silent;
  bool is_overdue = false;
  for (const Peer& peer : std::views::values(peers_)) {
    if (peer.has_finished || now - peer.last_heard <= timeout_ * 3 / 4) continue;
    silent[peer.rank] = rank_name(peer.rank, hosts_[peer.rank]);
    is_overdue = is_overdue || now - peer.last_heard > timeout_;
  }
  if (!is_overdue) return;
  const auto names = std::views::values(silent);
  end_job(silent_ranks({names.begin(), names.end()}, in_seconds(timeout_)));
}

void Watchdog::tell_all(const Message& message) const {
  for (const Peer& peer : std::views::values(peers_)) {
    peer.line.send(message);
  }
}

void Watchdog::end_job(const Failure& failure) const {
  if (announced_exit_code_ != 0) abort_job(announced_exit_code_);
  if (rank_ == 0) {
    tell_all({Kind::failed, failure.exit_code(), failure.what()});
    fail_requests_(failure.what());
  }
  // If rank 0 is lost, rank 1 speaks for all, unless it is lost too.
  if (rank_ > 1) std::this_thread::sleep_for(2s);
  report(failure);
  // An abort can overtake the message.
  std::this_thread::sleep_for(200ms);
  abort_job(failure.exit_code());
}

}  // namespace shardlm
