// Ranks from an outside launcher have no supervisor, so they watch each other: a thread on rank 0
// exchanges beats over TCP with one on every other rank, and ends the job if a peer is lost.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "comm/communicator.h"
#include "launch/failure.h"
#include "launch/hosts/host_settings.h"
#include "launch/line.h"
#include "launch/poller.h"

namespace shardlm {

// Has the launcher end every rank. Any thread may call it.
[[noreturn]] void abort_job(int exit_code);

class Watchdog {
 public:
  // Collective. `hosts` has each rank's, or an empty name if they all share one.
  Watchdog(Communicator& world, std::vector<std::string> hosts, const HostSettings& flags,
           std::function<void(const std::string&)> fail_requests);

  // Tells the others that this rank has failed and will report why, so its end is no news. If
  // a peer was lost first, that is the cause: the job ends for it, and this does not return.
  void announce(const Failure& failure);
  // Before leaving MPI in good order. From then on this rank neither watches nor is watched.
  void retire();

 private:
  struct Peer {
    Line line;
    int rank = 0;
    int process = 0;
    std::chrono::milliseconds last_heard{};
    bool has_finished = false;
  };

  void add(Line line, int rank);
  void admit_ranks(Communicator& world, const HostSettings& flags);
  void watch(const std::stop_token& stop);
  void on_news(Peer& peer);
  void check_silence(std::chrono::milliseconds now);
  void tell_all(const Message& message) const;
  [[noreturn]] void end_job(const Failure& failure) const;

  int rank_;
  std::vector<std::string> hosts_;
  std::chrono::milliseconds timeout_;
  std::function<void(const std::string&)> fail_requests_;
  Poller poller_;
  // By their lines' descriptors.
  std::map<int, Peer> peers_;
  // Not 0 once some rank has announced a failure.
  std::atomic<int> announced_exit_code_ = 0;
  std::atomic<bool> has_lost_peer_ = false;
  std::atomic<bool> is_retired_ = false;
  std::jthread thread_;
};

}  // namespace shardlm
