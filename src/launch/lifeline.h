// The line between the process that the user started and each rank. Either side learns from its
// closing that the other has ended. On the user's host it is a Unix socket with no file, open only
// to the same user. Ranks elsewhere come through a Gate.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "launch/line.h"

namespace shardlm {

// Tells a process that it is a rank, and where to connect: a socket's name, or a gate's ticket.
constexpr const char* lifeline_variable = "SHARDLM_LIFELINE";
// Set only on the other hosts, to their names in --hosts.
constexpr const char* host_variable = "SHARDLM_LIFELINE_HOST";

// A launcher would take some arguments for its own (":"), so they travel this way.
struct Orders {
  int ranks = 0;
  std::vector<std::string> arguments;
  std::string note;

  static Orders from(const Message& message);
  Message message() const;
};

struct Lifeline {
  Line line;
  // The user's standard input, output and error. None on another host.
  std::vector<Descriptor> streams;
};

// A rank's end. Nothing if no one listens there any more.
std::optional<Lifeline> connect_lifeline(const std::string& address);

pid_t peer_process(const Line& local_line);

class LifelineListener {
 public:
  LifelineListener();

  int descriptor() const { return socket_.number(); }
  std::string address() const;

  // Hands the caller our standard streams. Nothing if it was another user.
  std::optional<Line> accept_rank() const;

 private:
  Descriptor socket_;
};

}  // namespace shardlm
