// A TCP port that lets in the processes of one job, known by a random token, and no others.
#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "launch/line.h"
#include "launch/poller.h"

namespace shardlm {

// Who has called, by its own account.
struct Visitor {
  Line line;
  std::string host;
  int number = 0;
};

class Gate {
 public:
  // Listens on this host's `addresses`.
  explicit Gate(const std::vector<std::string>& addresses);

  // What call_gate() needs. It is a secret.
  const std::string& ticket() const { return ticket_; }

  // Ready when admit() has something to do.
  int descriptor() const { return poller_.descriptor(); }
  // Waits at most that long, and returns nothing unless a caller has shown the token.
  std::optional<Visitor> admit(std::chrono::milliseconds patience = {});

 private:
  void accept_caller();

  Poller poller_;
  Descriptor listener_;
  std::string token_;
  std::string ticket_;
  std::list<Line> unknown_;
};

// Tries all of the gate's addresses at once. Throws if none answers in time.
Line call_gate(const std::string& ticket, const std::string& own_host, int number,
               std::chrono::milliseconds patience);

// Has the kernel break a TCP line when the other host stops answering, even if we are stopped.
void break_when_cut_off(const Line& line, std::chrono::milliseconds timeout);

}  // namespace shardlm
