#include "launch/output.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>

#include "launch/terminal.h"

namespace shardlm {
namespace {

// Returns 0 or an errno.
int write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      // Whoever started us may have left the stream non-blocking.
      pollfd writable{.fd = descriptor, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

void check_output(int error) {
  if (error == EPIPE) throw OutputClosed();
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot write to standard output");
  }
}

}  // namespace

void print_output(std::string_view text) {
  check_output(write_all(STDOUT_FILENO, text));
}

void flush_output() {
  if (std::fflush(stdout) != 0) check_output(errno);
}

void print_log(std::string_view text) {
  write_all(STDERR_FILENO, text);
}

void print_notice(std::string_view lines) {
  const bool erases = !lines.empty() && isatty(STDERR_FILENO) != 0 && !is_dumb_terminal();
  print_log(erases ? "\x1b[K" + std::string(lines) : lines);
}

}  // namespace shardlm
