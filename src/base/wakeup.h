// Lets any thread end another's wait, also one that waits for other descriptors too.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <chrono>

#include "base/descriptor.h"

namespace shardlm {

class Wakeup {
 public:
  static constexpr std::chrono::milliseconds for_ever{-1};

  // Readable from a wake() to the next wait().
  int descriptor() const { return event_.number(); }

  void wake() const { eventfd_write(descriptor(), 1); }

  // Returns sooner if wake() has been called since the last wait, or if `other` can be read.
  void wait(std::chrono::milliseconds patience, int other = -1) const {
    std::array<pollfd, 2> watched{{{descriptor(), POLLIN, 0}, {other, POLLIN, 0}}};
    poll(watched.data(), watched.size(), static_cast<int>(patience.count()));
    eventfd_t count = 0;
    if (watched.front().revents != 0) eventfd_read(descriptor(), &count);
  }

 private:
  Descriptor event_{check_system(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")};
};

}  // namespace shardlm
