// Messages between a job's processes, over a Unix socket or TCP, and apart from MPI.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace shardlm {

struct Message {
  enum class Kind : int32_t {
    // Over TCP, the caller's token and host, and the answer to them.
    hello,
    welcome,
    // To a rank: the rank count, and its command line.
    orders,
    // From a rank. `number` is the rank once started, and the exit code once failed.
    started,
    beat,
    log,
    failed,
    finished,
    // To a rank on another host, in place of a signal. It repeats a `resume`.
    suspend,
    resume,
    terminate,
    // To rank 0, with the reason. It repeats this once its clients know.
    ending,
  };

  Kind kind = Kind::beat;
  int number = 0;
  std::string text;
};

// Several texts as one. Only the last may hold zero bytes.
std::string join_fields(const std::vector<std::string>& fields);
std::vector<std::string> split_fields(std::string_view text, size_t most = SIZE_MAX);

// Any thread may send, and one receives.
class Line {
 public:
  explicit Line(Descriptor socket) : socket_(std::move(socket)) {}

  const Descriptor& socket() const { return socket_; }
  int descriptor() const { return socket_.number(); }
  bool is_intact() const;

  // If the peer has ended, or takes nothing for this long, the message is lost.
  void send(const Message& message) const;
  void limit_sending(std::chrono::milliseconds limit) const;
  // Leaves it out if the peer is not reading.
  void send_beat() const;

  // Takes in what has arrived, without waiting. False once the line has broken.
  bool read_some();
  size_t unread_bytes() const { return input_.size(); }
  std::optional<Message> next();
  // Both of those. Nothing if the line breaks, or if no message comes in time.
  std::optional<Message> receive(std::chrono::milliseconds patience);

  // A process that is stopped is woken when a message comes or the line breaks.
  void wake_on_news() const;

 private:
  Descriptor socket_;
  std::unique_ptr<std::mutex> sending_ = std::make_unique<std::mutex>();
  std::string input_;
};

}  // namespace shardlm
