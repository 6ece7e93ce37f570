// The control channel between a rank and its job's monitor, apart from MPI, and its messages.
// Either side learns from its closing that the other has ended.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"

namespace shardlm {

struct Message {
  enum class Kind : int32_t {
    // Over TCP, the caller's process, token and host, and the answer to them.
    hello,
    welcome,
    // From a supervisor: the rank count with the command line, and then the job's note. A launcher
    // would take some arguments for its own (":"), so they travel this way.
    arguments,
    note,
    // Before the note, under --min-ranks: a JobHistory.
    history,
    // From a rank. `number` is the rank once started, and the exit code once failed.
    started,
    heartbeat,
    log,
    failed,
    finished,
    // As `failed`, for a rank that lost touch with the others.
    stranded,
    // From rank 0 and to it, as RankLink describes.
    remember,
    ready,
    progress,
    unfinished,
    regroup,
    // To a rank on another host, in place of a signal. It repeats a `resume`.
    suspend,
    resume,
    terminate,
    // To a rank, with the exit code and the reason. It repeats this once its clients know.
    ending,
    // To every rank of an outside launcher, once all can leave MPI in good order.
    dismissed,
    // Between a leader and rank 0, on a channel of their own.
    work,
  };

  Kind kind = Kind::heartbeat;
  int number = 0;
  std::string text;
};

// Several texts without zero bytes, as one.
std::string join_fields(const std::vector<std::string>& fields);
std::vector<std::string> split_fields(const std::string& text);

// Any thread may send, and one receives.
class Channel {
 public:
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  int descriptor() const { return socket_.number(); }
  bool is_intact() const;

  // If the peer has ended, or takes nothing for this long, the message is lost.
  void send(const Message& message) const;
  void limit_sending(std::chrono::milliseconds limit) const;
  // Leaves it out if the peer is not reading.
  void send_heartbeat() const;

  // Takes in what has arrived, without waiting. False once the channel has broken.
  bool read_some();
  size_t unread_bytes() const { return input_.size(); }
  std::optional<Message> next();
  // Both of those. Nothing if the channel breaks, or if no message comes in time.
  std::optional<Message> receive(std::chrono::milliseconds patience);

  // A process that is stopped is woken when a message comes or the channel breaks.
  void wake_on_news() const;

 private:
  Descriptor socket_;
  std::unique_ptr<std::mutex> sending_ = std::make_unique<std::mutex>();
  std::string input_;
};

}  // namespace shardlm
