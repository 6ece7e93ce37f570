#include "launch/watch/monitor.h"

#include <sys/socket.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "launch/output.h"
#include "launch/signals.h"

namespace shardlm {

using namespace std::chrono_literals;

Failure lost_rank(const std::string& rank, pid_t process) {
  return {exit_failure,
          fmt::format("{} (process {}) was killed or crashed. The kernel's log says so if memory "
                      "ran out",
                      rank, process)};
}

Failure unless_signalled(const Failure& loss) {
  std::this_thread::sleep_for(100ms);
  return is_termination_requested() ? Failure(exit_code_of_signal(termination_signal()), "") : loss;
}

Failure silent_ranks(const std::vector<std::string>& ranks, std::chrono::milliseconds timeout) {
  return {exit_failure,
          fmt::format("no sign of life from {} in {} s: frozen, or cut off. --host-timeout sets "
                      "this limit",
                      fmt::join(ranks, ", "), std::chrono::duration<double>(timeout).count())};
}

const Monitor::Peer& Monitor::add(Caller caller) {
  const int descriptor = caller.channel.descriptor();
  poller_.add(descriptor);
  caller.channel.limit_sending(settings_.timeout);
  return peers_.emplace(descriptor, Peer{std::move(caller), now()}).first->second;
}

void Monitor::add_source(int descriptor, std::function<void()> on_ready) {
  poller_.add(descriptor);
  sources_[descriptor] = std::move(on_ready);
}

std::string Monitor::run(const std::function<void()>& on_idle) {
  while (finished_ < settings_.ranks) {
    if (!failures_.empty()) throw find_cause();
    // A rank is not silent just because we were slow to listen.
    if (handle_next(0ms)) continue;
    on_idle();
    check_silence();
    handle_next(tick_);
  }
  return result_;
}

bool Monitor::handle_next(std::chrono::milliseconds patience) {
  const std::optional<int> ready = poller_.next_ready(patience);
  if (!ready) return false;
  if (!peers_.contains(*ready)) {
    sources_.at (*ready)();
  } else if (!hear(peers_.at(*ready))) {
    auto closed = peers_.extract(*ready);
    on_close(closed.mapped());
  }
  return true;
}

bool Monitor::hear(Peer& peer) {
  if (!peer.channel.read_some()) return false;
  peer.last_heard = now();
  while (const std::optional<Message> message = peer.channel.next()) {
    on_message(peer, *message);
  }
  return true;
}

void Monitor::on_message(Peer& peer, const Message& message) {
  if (message.kind == Message::Kind::started) {
    peer.rank = message.number;
    ++started_;
  } else if (message.kind == Message::Kind::heartbeat && settings_.is_on_rank_0) {
    peer.channel.send_heartbeat();
  } else if (message.kind == Message::Kind::log) {
    print_notice(fmt::format("{}: {}\n", peer.host, message.text));
  } else if (message.kind == Message::Kind::resume) {
    peer.is_suspended = false;
  } else if (message.kind == Message::Kind::finished) {
    if (peer.rank == 0) result_ = message.text;
    peer.has_reported = true;
    ++finished_;
  } else if (message.kind == Message::Kind::failed || message.kind == Message::Kind::stranded) {
    peer.has_reported = true;
    // Other ranks may lose touch with one that has met an error.
    if (failures_.empty() || losses_) {
      if (peer.is_relay()) blame({.host = peer.host, .is_whole_host = true});
      if (message.kind == Message::Kind::stranded) blame_nobody();
    }
    // Ranks that each check the same input fail in any order, and rank 0 has the user's own files.
    const int order = settings_.is_on_rank_0 ? *peer.rank : static_cast<int>(failures_.size());
    failures_.try_emplace(order, message.number, message.text);
  } else if (message.kind != Message::Kind::heartbeat && settings_.on_report) {
    settings_.on_report(message);
  }
}

void Monitor::on_close(Peer& peer) {
  if (peer.has_reported || peer.is_relay()) return;
  // Only a plain failure can be a loss's symptom.
  if (!failures_.empty() && reported_failure().exit_code() != exit_failure) return;
  // Only the first to close, as Hydra at times kills the rest whatever it was told.
  blame(peer);
  if (peer.rank) {
    const Failure loss = lost_rank(rank_name(peer.rank, peer.host), peer.process);
    // An outside launcher may be about to kill the rest, so a server's clients are told at once.
    if (settings_.is_on_rank_0) announce(loss);
    throw settings_.on_report ? loss : unless_signalled(loss);
  }
  throw StartFailure(exit_failure, rank_name({}, peer.host) + " ended while MPI was starting");
}

void Monitor::check_silence() {
  // Ranks that fell silent together were last heard at different times.
  if (std::ranges::any_of(peers(),
                          [&](const Peer& peer) { return is_silent(peer, settings_.timeout); })) {
    throw silent_ranks(blame_silent(settings_.timeout * 3 / 4), settings_.timeout);
  }
  // The first `resume` may have come just before the rank stopped itself.
  for (const Peer& peer : peers()) {
    if (peer.is_suspended && now() - peer.last_heard > tick_)
      peer.channel.send({Message::Kind::resume});
  }
}

bool Monitor::is_silent(const Peer& peer, std::chrono::milliseconds time) {
  // A job that can go on without a rank does not wait out its start for it.
  const bool is_watched = peer.rank || (settings_.on_report && !peer.is_relay());
  return is_watched && !peer.has_reported && now() - peer.last_heard > time;
}

std::vector<std::string> Monitor::blame_silent(std::chrono::milliseconds time) {
  std::set<std::pair<std::optional<int>, std::string>> names;
  for (Peer& peer : std::views::values(peers_)) {
    if (!is_silent(peer, time)) continue;
    blame(peer);
    names.emplace(peer.rank, rank_name(peer.rank, peer.host));
  }
  const auto in_order = std::views::values(names);
  return {in_order.begin(), in_order.end()};
}

Failure Monitor::find_cause() {
  // MPI may fail on a healthy rank because it has noticed a fault before we did.
  const bool may_be_symptom =
      settings_.spans_hosts && reported_failure().exit_code() == exit_failure;
  std::chrono::milliseconds grace = may_be_symptom ? 200ms : 0ms;
  if (settings_.is_on_rank_0) grace = reported_failure().exit_code() == exit_bad_input ? 1s : 200ms;
  for (const auto end = now() + grace; now() < end && std::ssize(failures_) < settings_.ranks;) {
    handle_next(10ms);
  }
  if (!may_be_symptom) return reported_failure();
  const std::vector<std::string> silent = blame_silent(5 * tick_);
  return silent.empty() ? reported_failure() : silent_ranks(silent, 5 * tick_);
}

void Monitor::blame(Loss loss) {
  blame_nobody();
  for (Peer& peer : std::views::values(peers_)) {
    if (loss.is_whole_host && peer.host == loss.host) peer.is_blamed = true;
  }
  losses_->push_back(std::move(loss));
}

void Monitor::blame(Peer& peer) {
  if (!std::exchange(peer.is_blamed, true)) blame({peer.host, peer.rank});
}

void Monitor::blame_nobody() {
  if (!losses_) losses_.emplace();
}

void Monitor::wait_for_ends() {
  for (const Peer& peer : peers()) {
    if (!peer.is_local) shutdown(peer.channel.descriptor(), SHUT_WR);
  }
  const auto start = now();
  for (Peer& peer : std::views::values(peers_)) {
    if (peer.is_relay() || (peer.is_blamed && !peer.is_local)) continue;
    // This host's are dying for certain, but another may have been cut off meanwhile.
    const auto end = start + (peer.is_local ? 60s : std::min(settings_.timeout, 5000ms));
    // What it said last may be for the next job.
    while (now() < end && (!has_event(peer.channel.descriptor(), POLLIN, tick_) || hear(peer))) {
    }
  }
}

bool Monitor::have_all_refused() const {
  return std::ranges::count(std::views::values(failures_), exit_bad_input, &Failure::exit_code) ==
         settings_.ranks;
}

void Monitor::announce(const Failure& failure) {
  // Under a supervisor the message wakes a frozen rank, and only rank 0 has anything left to do.
  for (const Peer& peer : peers()) {
    if (peer.rank != 0 && !settings_.is_on_rank_0) continue;
    peer.channel.send({Message::Kind::ending, failure.exit_code(), failure.what()});
  }
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  for (Peer& peer : std::views::values(peers_)) {
    if (peer.rank != 0) continue;
    while (peer.channel.is_intact() && std::chrono::steady_clock::now() < deadline) {
      const std::optional<Message> answer = peer.channel.receive(100ms);
      if (answer && answer->kind == Message::Kind::ending) return;
    }
  }
}

void Monitor::tell_remote_ranks(Message::Kind kind) {
  for (Peer& peer : std::views::values(peers_)) {
    if (peer.is_local || peer.is_relay()) continue;
    peer.channel.send({kind});
    if (kind == Message::Kind::suspend) peer.is_suspended = true;
  }
}

}  // namespace shardlm
