// slow_link DEVICE DEVICE DELAY_MS GBIT_PER_S
// Carries the frames between two network devices as a slower cable would: each waits for the line,
// takes its time on it, and arrives after the delay. A rate of 0 is no limit. Not every kernel has
// netem, and a token bucket lets short messages through at once.
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

// Of what a full Ethernet frame takes on the wire, the part that is TCP's payload.
constexpr double payload_share = 1448.0 / 1538;

void check(long result, const char* action) {
  if (result >= 0) return;
  std::perror(action);
  std::exit(1);
}

int open_device(const char* name) {
  const int device = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0);
  check(device, name);
  const auto set = [&](int level, int option, int value) {
    check(setsockopt(device, level, option, &value, sizeof(value)), name);
  };
  // Long segments then pass whole, as they do between the devices of a bridge.
  set(SOL_PACKET, PACKET_VNET_HDR, 1);
  // PACKET_IGNORE_OUTGOING, which the toolchain's old headers lack.
  constexpr int ignore_outgoing = 23;
  set(SOL_PACKET, ignore_outgoing, 1);
  set(SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20);
  set(SOL_SOCKET, SO_SNDBUFFORCE, 64 << 20);
  const sockaddr_ll address{.sll_family = AF_PACKET,
                            .sll_protocol = htons(ETH_P_ALL),
                            .sll_ifindex = static_cast<int>(if_nametoindex(name))};
  check(bind(device, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), name);
  return device;
}

class Direction {
 public:
  Direction(int source, int target, Seconds delay, double bits_per_s)
      : source_(source), target_(target), delay_(delay), bits_per_s_(bits_per_s) {}

  // Returns when it next has a frame to deliver.
  Clock::time_point carry() {
    for (ssize_t size = 0; (size = recv(source_, buffer_.data(), buffer_.size(), 0)) > 0;) {
      const double bits = 8 * static_cast<double>(size) / payload_share;
      const Seconds on_line(bits_per_s_ > 0 ? bits / bits_per_s_ : 0);
      line_free_ =
          std::max(line_free_, Clock::now()) + std::chrono::round<Clock::duration>(on_line);
      frames_.push_back({line_free_ + std::chrono::round<Clock::duration>(delay_),
                         {buffer_.begin(), buffer_.begin() + size}});
    }
    for (; !frames_.empty() && frames_.front().due <= Clock::now(); frames_.pop_front()) {
      check(send(target_, frames_.front().bytes.data(), frames_.front().bytes.size(), 0), "send");
    }
    return frames_.empty() ? Clock::now() + 1s : frames_.front().due;
  }

 private:
  struct Frame {
    Clock::time_point due;
    std::vector<char> bytes;
  };

  int source_;
  int target_;
  Seconds delay_;
  double bits_per_s_;
  Clock::time_point line_free_;
  std::deque<Frame> frames_;
  std::vector<char> buffer_ = std::vector<char>(1 << 17);
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) return 2;
  // It shares the ranks' cores, and they spin while they wait.
  const sched_param priority{.sched_priority = 1};
  check(sched_setscheduler(0, SCHED_FIFO, &priority), "take priority");
  prctl(PR_SET_TIMERSLACK, 1);

  const int left = open_device(arguments[1]);
  const int right = open_device(arguments[2]);
  const Seconds delay(std::strtod(arguments[3], nullptr) / 1000);
  const double bits_per_s = 1e9 * std::strtod(arguments[4], nullptr);
  Direction rightward(left, right, delay, bits_per_s);
  Direction leftward(right, left, delay, bits_per_s);
  std::puts("ready");
  std::fflush(stdout);
  while (true) {
    const Clock::time_point due = std::min(rightward.carry(), leftward.carry());
    const std::chrono::nanoseconds pause = std::max(due - Clock::now(), Clock::duration{});
    const timespec timeout{.tv_sec = pause / 1s, .tv_nsec = (pause % 1s).count()};
    std::array<pollfd, 2> devices{
        {{.fd = left, .events = POLLIN}, {.fd = right, .events = POLLIN}}};
    ppoll(devices.data(), devices.size(), &timeout, nullptr);
  }
}
