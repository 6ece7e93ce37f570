// Waits for any of several descriptors. Unlike poll(), it tells which was ready first.
#pragma once

#include <sys/epoll.h>

#include <cerrno>
#include <chrono>
#include <optional>

#include "base/descriptor.h"

namespace shardlm {

// Closing a descriptor removes it.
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

}  // namespace shardlm
