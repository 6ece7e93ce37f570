// The watching side of a job: it hears every rank's heartbeats and reports, decides what is to
// blame for a failure, and tells the ranks. It runs in the supervisor, or under an outside launcher
// on a thread of rank 0. heartbeat.h has the other side.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "launch/failure.h"
#include "launch/watch/loss.h"
#include "launch/watch/sockets.h"
#include "launch/watch/waiting.h"

namespace shardlm {

// For a rank whose channel has closed. `rank` is as rank_name() gives it.
Failure lost_rank(const std::string& rank, pid_t process);
// Ends quietly instead if a signal for the whole job comes in a moment. It may have reached the
// lost rank first, before that had anything to save.
Failure unless_signalled(const Failure& loss);
Failure silent_ranks(const std::vector<std::string>& ranks, std::chrono::milliseconds timeout);

// A process ended before it had a rank, so only its launcher's output can tell why.
class StartFailure : public Failure {
 public:
  using Failure::Failure;
};

class Monitor {
 public:
  struct Settings {
    int ranks = 1;
    std::chrono::milliseconds timeout{};
    bool spans_hosts = false;
    // It can then be lost like any rank, so it answers heartbeats. And it cannot kill the ranks, so
    // it waits to hear whether all have failed alike, and tells each of the end.
    bool is_on_rank_0 = false;
    // Set if another job may follow. It gets what rank 0 says through its RankLink.
    std::function<void(const Message&)> on_report;
  };

  // A rank, or one end of ssh.
  struct Peer : Caller {
    std::chrono::milliseconds last_heard{};
    // Known once MPI has started.
    std::optional<int> rank;
    // It has finished or failed, so its end is no news.
    bool has_reported = false;
    bool is_suspended = false;
    bool is_blamed = false;
  };

  explicit Monitor(Settings settings) : settings_(std::move(settings)) {}

  const Peer& add(Caller caller);
  // For whatever else run() is to wait for.
  void add_source(int descriptor, std::function<void()> on_ready);

  // Returns rank 0's result once all ranks have finished, or throws the Failure that is to blame.
  // Calls `on_idle` whenever nothing is waiting to be read, and about once a heartbeat.
  std::string run(const std::function<void()>& on_idle = [] {});

  // Says that the job is ending, and gives rank 0 time to tell a server's clients.
  void announce(const Failure& failure);
  void tell_remote_ranks(Message::Kind kind);

  // Set if the Failure came of a fault rather than of an error, though none may be to blame.
  const std::optional<std::vector<Loss>>& losses() const { return losses_; }
  void blame(Loss loss);
  void blame_nobody();
  // Has the ranks on other hosts end, and waits a while for all that are not to blame.
  void wait_for_ends();

  auto peers() const { return std::views::values(peers_); }
  std::chrono::milliseconds now() { return clock_.now(); }
  bool have_all_started() const { return started_ == settings_.ranks; }
  // Whether every rank has reported bad input.
  bool have_all_refused() const;

 private:
  bool handle_next(std::chrono::milliseconds patience);
  // False once its channel has broken.
  bool hear(Peer& peer);
  void on_message(Peer& peer, const Message& message);
  void on_close(Peer& peer);
  void check_silence();
  bool is_silent(const Peer& peer, std::chrono::milliseconds time);
  // Returns their names.
  std::vector<std::string> blame_silent(std::chrono::milliseconds time);
  void blame(Peer& peer);
  Failure find_cause();
  const Failure& reported_failure() const { return failures_.begin()->second; }

  const Settings settings_;
  const std::chrono::milliseconds tick_ = heartbeat_interval(settings_.timeout);
  AwakeClock clock_{tick_};
  Poller poller_;
  // Both by their descriptors.
  std::map<int, Peer> peers_;
  std::map<int, std::function<void()>> sources_;
  // In the order of their claim to be the cause.
  std::map<int, Failure> failures_;
  std::optional<std::vector<Loss>> losses_;
  std::string result_;
  int started_ = 0;
  int finished_ = 0;
};

}  // namespace shardlm
