#include "launch/signals.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <string_view>
#include <tuple>
#include <vector>

#include "launch/failure.h"
#include "launch/terminal.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// Globals, because a signal handler can reach nothing else.
bool is_under_nohup = false;
std::atomic<bool> defers_termination = false;
std::atomic<bool> defers_interrupts = false;
std::atomic<int> first_noted_signal = 0;
std::atomic<std::chrono::steady_clock::duration> first_interrupt_time{};
std::atomic<pid_t> first_interrupter = 0;
// Of the signal that a queue gave out last.
pid_t queued_sender = 0;

// UCX takes SIGHUP for its debugging as it loads, and after that nohup has left no trace.
void note_nohup(int /*argument_count*/, char** /*arguments*/, char** /*environment*/) {
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  is_under_nohup = hangup.sa_handler == SIG_IGN;
}

[[gnu::used, gnu::section(".preinit_array")]]
constexpr auto nohup_before_libraries_start = &note_nohup;

std::vector<int> ending_signals() {
  std::vector<int> signals{SIGINT, SIGTERM, SIGQUIT};
  if (!is_under_nohup) signals.push_back(SIGHUP);
  return signals;
}

void exit_for(int signal) {
  restore_terminal();
  // The shell's prompt should not follow "^C" on the same line.
  if (signal == SIGINT && owns_terminal()) std::ignore = write(STDOUT_FILENO, "\n", 1);
  _exit(exit_code_of_signal(signal));
}

// One interrupt may arrive twice: `timeout` signals a process and then its group, and a launcher
// passes on what its ranks may have had themselves. A terminal's `sender` is 0.
bool is_second_interrupt(pid_t sender) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  std::chrono::steady_clock::duration first{};
  if (!first_interrupt_time.compare_exchange_strong(first, now)) {
    return now - first > (sender == first_interrupter ? 10ms : 1000ms);
  }
  first_interrupter = sender;
  constexpr std::string_view notice = "\nSaving after this step. Ctrl-C again ends at once\n";
  if (sender == 0) std::ignore = write(STDERR_FILENO, notice.data(), notice.size());
  return false;
}

// False for a second Ctrl-C.
bool note_signal(int signal, pid_t sender) {
  if (signal == SIGINT && is_second_interrupt(sender)) return false;
  int none = 0;
  first_noted_signal.compare_exchange_strong(none, signal);
  return true;
}

bool is_deferrable(int signal) {
  return signal == SIGTERM || (defers_interrupts && (signal == SIGINT || signal == SIGHUP));
}

}  // namespace

void handle_signals() {
  remember_terminal();
  struct sigaction action{};
  action.sa_handler = exit_for;
  for (const int signal : ending_signals()) {
    sigaction(signal, &action, nullptr);
  }
  if (is_under_nohup) std::signal(SIGHUP, SIG_IGN);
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
  action.sa_sigaction = [](int signal, siginfo_t* origin, void* /*context*/) {
    if (!note_signal(signal, origin->si_pid)) exit_for(signal);
  };
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal : ending_signals()) {
    if (is_deferrable(signal)) sigaction(signal, &action, nullptr);
  }
  defers_termination = true;
}

bool is_termination_deferred() {
  return defers_termination;
}

bool is_termination_requested() {
  return first_noted_signal != 0;
}

int termination_signal() {
  return first_noted_signal;
}

void treat_interrupts_as_termination() {
  defers_interrupts = true;
}

bool defer_queued(int signal) {
  return is_deferrable(signal) && note_signal(signal, queued_sender);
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
  // A blocked signal is queued even while it is ignored.
  struct sigaction ignore{};
  ignore.sa_handler = SIG_IGN;
  sigaction(SIGHUP, &ignore, &hangup_before_);
}

SignalQueue::~SignalQueue() {
  struct sigaction present{};
  sigaction(SIGHUP, nullptr, &present);
  // Unless defer_termination() has set it since.
  if (present.sa_handler == SIG_IGN) sigaction(SIGHUP, &hangup_before_, nullptr);
  pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
}

int SignalQueue::take() const {
  signalfd_siginfo signal{};
  check_system(static_cast<int>(read(descriptor(), &signal, sizeof(signal))), "read a signal");
  queued_sender = static_cast<pid_t>(signal.ssi_pid);
  return static_cast<int>(signal.ssi_signo);
}

void fail_for_signal(int signal) {
  raise(signal);
  throw Failure(exit_code_of_signal(signal), "");
}

}  // namespace shardlm
