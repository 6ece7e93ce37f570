// Signals, in the process that the user started.
#pragma once

#include <csignal>

#include "base/descriptor.h"

namespace shardlm {

// Remembers the terminal's modes. From now on SIGINT, SIGTERM, SIGHUP and SIGQUIT restore them and
// exit with 128 plus their number, and a write to a closed pipe fails instead of killing. Under
// nohup, SIGHUP stays ignored.
void handle_signals();

// From now on SIGTERM is only noted, however often it comes: a scheduler and a launcher may both
// send one.
void defer_termination();
bool is_termination_deferred();
bool is_termination_requested();
// The first signal that was noted, or 0.
int termination_signal();

// For a job with work to save: wherever SIGTERM is deferred from now on, so are SIGHUP and the
// first SIGINT.
void treat_interrupts_as_termination();

// Notes a signal from a queue as defer_termination() would. False if it is to end the job at once.
bool defer_queued(int signal);

// While one lives, the signals above, SIGTSTP, SIGWINCH and SIGCHLD wait in it to be read. A
// process that is started meanwhile ignores SIGHUP, which would end mpiexec before its ranks save.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  int descriptor() const { return queue_.number(); }
  int take() const;

 private:
  sigset_t blocked_before_{};
  struct sigaction hangup_before_{};
  Descriptor queue_;
};

// For an ending signal taken from a queue. Its handler runs once the queue has gone.
[[noreturn]] void fail_for_signal(int signal);

}  // namespace shardlm
