// How control channels get connected: over a Unix socket on a supervisor's own host, else over TCP.
#pragma once

#include <sys/epoll.h>
#include <sys/types.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "launch/watch/channel.h"

namespace shardlm {

// Tells a process that it is a supervisor's rank, and where to connect: a LocalListener's address,
// or a TcpListener's ticket.
constexpr const char* supervisor_variable = "SHARDLM_SUPERVISOR";
// Set only on the other hosts, to their names in --hosts.
constexpr const char* host_variable = "SHARDLM_JOB_HOST";

// What either end of ssh gives as its process.
constexpr pid_t relay_process = 0;

// Who has connected, by its own account.
struct Caller {
  Channel channel;
  // Empty if the job has one host.
  std::string host;
  pid_t process = 0;
  bool is_local = false;

  bool is_relay() const { return !is_local && process == relay_process; }
};

// Waits for any of several descriptors. Unlike poll(), it tells which was ready first. Closing a
// descriptor removes it.
class Poller {
 public:
  // Ready when one of its own is.
  int descriptor() const { return events_.number(); }

  void add(int watched) const {
    epoll_event event{.events = EPOLLIN, .data = {.fd = watched}};
    check_system(epoll_ctl(descriptor(), EPOLL_CTL_ADD, watched, &event), "watch a rank");
  }

  void remove(int watched) const { epoll_ctl(descriptor(), EPOLL_CTL_DEL, watched, nullptr); }

  std::optional<int> next_ready(std::chrono::milliseconds patience = {}) const {
    epoll_event event{};
    const int count = epoll_wait(descriptor(), &event, 1, static_cast<int>(patience.count()));
    if (count < 0 && errno == EINTR) return next_ready();
    if (check_system(count, "wait for the ranks") == 0) return std::nullopt;
    return int{event.data.fd};
  }

 private:
  Descriptor events_{check_system(epoll_create1(EPOLL_CLOEXEC), "watch the ranks")};
};

// A Unix socket with no file, open only to the same user.
class LocalListener {
 public:
  LocalListener();

  int descriptor() const { return socket_.number(); }
  std::string address() const;

  // Hands the caller our standard streams, and then any `leader`. Nothing if it was another user.
  std::optional<Caller> admit(const std::string& own_host, const Channel* leader = nullptr) const;

 private:
  Descriptor socket_;
};

// Nothing if no one listens there any more. `streams` gets what the listener hands over.
std::optional<Channel> connect_local(const std::string& address, std::vector<Descriptor>& streams);

// Both ends of a channel within this process.
std::array<Channel, 2> channel_pair();

// A port that lets in the processes of one job, known by a random token, and no others.
class TcpListener {
 public:
  // Listens on this host's `addresses`.
  explicit TcpListener(const std::vector<std::string>& addresses);

  // What connect_tcp() needs. It is a secret.
  const std::string& ticket() const { return ticket_; }

  // Ready when admit() has something to do.
  int descriptor() const { return poller_.descriptor(); }
  // Waits at most that long, and returns nothing unless a caller has shown the token.
  std::optional<Caller> admit(std::chrono::milliseconds patience = {});

 private:
  void accept_caller();

  Poller poller_;
  Descriptor listener_;
  std::string token_;
  std::string ticket_;
  std::list<Channel> unknown_;
};

// Tries all of the listener's addresses at once. Throws if none answers in time.
Channel connect_tcp(const std::string& ticket, const std::string& own_host, pid_t own_process,
                    std::chrono::milliseconds patience);

// Has the kernel break a TCP channel when the other host stops answering, even if we are stopped.
void break_when_cut_off(const Channel& channel, std::chrono::milliseconds timeout);

}  // namespace shardlm
