#include "launch/terminal.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

#include "launch/output.h"

namespace shardlm {
namespace {

// Globals, because a signal handler can reach nothing else.
std::optional<termios> first_modes;
bool is_terminal_held = false;
bool marks_pastes = false;

// The shell gives the modes to the foreground job. A terminal that is not our session's has none.
bool may_set_modes() {
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return foreground == getpgrp() || (is_terminal_held && foreground < 0);
}

// In a pipeline the modes may be a pager's business, unless we are the one to read the keys.
std::optional<termios> own_terminal_modes() {
  termios modes{};
  const bool is_ours = (is_terminal_held || isatty(STDOUT_FILENO) != 0) && may_set_modes();
  return is_ours && tcgetattr(STDIN_FILENO, &modes) == 0 ? std::optional(modes) : std::nullopt;
}

void set_terminal_modes(const std::optional<termios>& modes, bool wants_paste_marks) {
  if (!modes || !may_set_modes()) return;
  tcsetattr(STDIN_FILENO, TCSANOW, &*modes);
  if (marks_pastes) print_log(wants_paste_marks ? "\x1b[?2004h" : "\x1b[?2004l");
}

// In the background, SIGTTOU stops us here.
void wait_for_foreground() {
  tcdrain(STDIN_FILENO);
}

}  // namespace

void remember_terminal() {
  first_modes = own_terminal_modes();
}

bool owns_terminal() {
  return first_modes && isatty(STDOUT_FILENO) != 0;
}

void hold_terminal() {
  wait_for_foreground();
  is_terminal_held = true;
  marks_pastes = !is_dumb_terminal();
  remember_terminal();
  if (!first_modes) return;

  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) {
    const int error = errno;
    suspend_self();
    errno = error;
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTSTP, &action, nullptr);

  termios modes = *first_modes;
  modes.c_lflag &= ~(ICANON | ECHO | IEXTEN);
  // Ctrl-S would freeze the output, which Ctrl-C as a key cannot thaw.
  modes.c_iflag &= ~(ICRNL | INLCR | IXON);
  modes.c_cc[VMIN] = 1;
  modes.c_cc[VTIME] = 0;
  set_terminal_modes(modes, /*wants_paste_marks=*/true);
}

cc_t exchange_interrupt_key(cc_t key) {
  termios modes{};
  if (tcgetattr(STDIN_FILENO, &modes) != 0) return _POSIX_VDISABLE;
  std::swap(key, modes.c_cc[VINTR]);
  tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  return key;
}

void restore_interrupt_key() {
  if (is_terminal_held && first_modes) exchange_interrupt_key(first_modes->c_cc[VINTR]);
}

void restore_terminal() {
  // The shell would run what was typed for us.
  if (is_terminal_held && may_set_modes()) tcflush(STDIN_FILENO, TCIFLUSH);
  set_terminal_modes(first_modes, /*wants_paste_marks=*/false);
}

void suspend_self() {
  const std::optional<termios> present_modes = own_terminal_modes();
  restore_terminal();
  // Unlike SIGSTOP, this does nothing where there is no shell to continue us.
  sigset_t stop{};
  sigemptyset(&stop);
  sigaddset(&stop, SIGTSTP);
  sigset_t blocked_before{};
  struct sigaction action_before{};
  const struct sigaction stopping{};
  if (is_terminal_held) sigaction(SIGTSTP, &stopping, &action_before);
  pthread_sigmask(SIG_UNBLOCK, &stop, &blocked_before);
  raise(SIGTSTP);
  pthread_sigmask(SIG_SETMASK, &blocked_before, nullptr);
  if (is_terminal_held) {
    sigaction(SIGTSTP, &action_before, nullptr);
    wait_for_foreground();
  }
  set_terminal_modes(present_modes, /*wants_paste_marks=*/true);
}

bool is_dumb_terminal() {
  const char* name = std::getenv("TERM");
  return name != nullptr && std::string_view(name) == "dumb";
}

}  // namespace shardlm
