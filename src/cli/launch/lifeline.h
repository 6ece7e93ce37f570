// The connection between the process that the user started and each rank: a Unix socket with no
// file, open only to the same user. Either side learns from its closing that the other has ended.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/launch/descriptor.h"

namespace shardlm {

// Tells a process that it is a rank, and where to connect.
constexpr const char* lifeline_variable = "SHARDLM_LIFELINE";

// What a rank is given when it connects.
struct Assignment {
  int ranks = 0;
  std::vector<std::string> arguments;
  std::string note;
  // The user's standard input, output and error.
  std::vector<Descriptor> streams;
  // Where rank 0 leaves what it returns.
  Descriptor result;
};

// What a rank tells of itself.
struct Report {
  enum class Kind { started, finished, failed };

  Kind kind = Kind::started;
  // The rank once started; the exit code once failed.
  int number = 0;
  std::string message;
};

class Lifeline {
 public:
  // A rank's end. Nothing if no one listens there any more.
  static std::optional<Lifeline> connect_to(const std::string& address);

  explicit Lifeline(Descriptor socket) : socket_(std::move(socket)) {}

  int descriptor() const { return socket_.number(); }
  pid_t peer_process() const;

  bool is_intact() const;
  // A process that is stopped when the line breaks is woken to see it.
  void wait_until_broken() const;

  // Sending to a peer that has ended does nothing, and receiving from one returns nothing.
  // `orders` comes from pack_orders().
  void send_assignment(int ranks, const Descriptor& orders, const Descriptor& result) const;
  std::optional<Assignment> receive_assignment() const;
  void send_report(const Report& report) const;
  std::optional<Report> receive_report() const;

 private:
  Descriptor socket_;
};

// A launcher would take some arguments for its own (":"), so they travel this way too.
Descriptor pack_orders(const std::vector<std::string>& arguments, const std::string& note);

class LifelineListener {
 public:
  LifelineListener();

  int descriptor() const { return socket_.number(); }
  std::string address() const;

  // Nothing if the caller was another user.
  std::optional<Lifeline> accept_rank() const;

 private:
  Descriptor socket_;
};

}  // namespace shardlm
