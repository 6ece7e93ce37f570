#include "cli/launch/signals.h"

#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#include <atomic>
#include <optional>
#include <tuple>
#include <vector>

#include "cli/failure.h"

namespace shardlm {
namespace {

// Globals, because a signal handler can reach nothing else.
std::optional<termios> first_modes;
std::atomic<bool> has_had_sigterm = false;

bool is_in_foreground() {
  return tcgetpgrp(STDIN_FILENO) == getpgrp();
}

// In a pipeline the modes may be a pager's business, and in the background the shell's.
std::optional<termios> own_terminal_modes() {
  termios modes{};
  if (isatty(STDOUT_FILENO) == 0 || !is_in_foreground() || tcgetattr(STDIN_FILENO, &modes) != 0) {
    return std::nullopt;
  }
  return modes;
}

void set_terminal_modes(const std::optional<termios>& modes) {
  if (modes && is_in_foreground()) tcsetattr(STDIN_FILENO, TCSANOW, &*modes);
}

std::vector<int> ending_signals() {
  std::vector<int> signals{SIGINT, SIGTERM, SIGQUIT};
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  const bool is_under_nohup = hangup.sa_handler == SIG_IGN;
  if (!is_under_nohup) signals.push_back(SIGHUP);
  return signals;
}

void exit_for(int signal) {
  restore_terminal();
  // The shell's prompt should not follow "^C" on the same line.
  if (signal == SIGINT && first_modes) std::ignore = write(STDOUT_FILENO, "\n", 1);
  _exit(exit_code_of_signal(signal));
}

}  // namespace

void handle_signals() {
  first_modes = own_terminal_modes();
  struct sigaction action{};
  action.sa_handler = exit_for;
  for (const int signal : ending_signals()) {
    sigaction(signal, &action, nullptr);
  }
  std::signal(SIGPIPE, SIG_IGN);
  // A write past ulimit -f then fails, and is reported, as on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  // So Hydra tells of a rank's death, when it is not to kill the others.
  std::signal(SIGUSR1, SIG_IGN);
  // If our parent left it ignored, we could not wait for mpiexec.
  std::signal(SIGCHLD, SIG_DFL);
}

void defer_termination() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { has_had_sigterm = true; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

bool is_termination_requested() {
  return has_had_sigterm;
}

void restore_terminal() {
  set_terminal_modes(first_modes);
}

void suspend_self() {
  const std::optional<termios> present_modes = own_terminal_modes();
  restore_terminal();
  // Unlike SIGSTOP, this does nothing where there is no shell to continue us.
  sigset_t stop{};
  sigemptyset(&stop);
  sigaddset(&stop, SIGTSTP);
  sigset_t before{};
  pthread_sigmask(SIG_UNBLOCK, &stop, &before);
  raise(SIGTSTP);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  set_terminal_modes(present_modes);
}

SignalQueue::SignalQueue() {
  sigset_t signals{};
  sigemptyset(&signals);
  for (const int signal : ending_signals()) {
    sigaddset(&signals, signal);
  }
  for (const int signal : {SIGTSTP, SIGWINCH, SIGCHLD}) {
    sigaddset(&signals, signal);
  }
  queue_ = Descriptor(check_system(signalfd(-1, &signals, SFD_CLOEXEC), "queue signals"));
  pthread_sigmask(SIG_BLOCK, &signals, &blocked_before_);
}

SignalQueue::~SignalQueue() {
  pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
}

int SignalQueue::take() const {
  signalfd_siginfo signal{};
  check_system(static_cast<int>(read(descriptor(), &signal, sizeof(signal))), "read a signal");
  return static_cast<int>(signal.ssi_signo);
}

void fail_for_signal(int signal) {
  raise(signal);
  throw Failure(exit_code_of_signal(signal), "");
}

}  // namespace shardlm
