#include "launch/launch.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "launch/hosts/relay.h"
#include "launch/output.h"
#include "launch/outside/outside.h"
#include "launch/signals.h"
#include "launch/supervised/rank.h"
#include "launch/terminal.h"
#include "launch/watch/sockets.h"

namespace shardlm {
namespace {

// Otherwise the next file that we open would take a closed stream's number, and get its text.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

int run_role(const Program& program, const std::vector<std::string>& arguments) {
  if (const std::optional<int> exit_code = run_if_relay(arguments)) return *exit_code;
  if (const char* address = std::getenv(supervisor_variable)) {
    return run_supervised_rank(program, address);
  }
  if (const std::optional<Task> task = outside_task()) {
    return run_outside_rank(program, arguments, *task);
  }
  if (program.parse(arguments)) program.run_command(nullptr);
  flush_output();
  return 0;
}

}  // namespace

int run_process(const Program& program, const std::vector<std::string>& arguments) {
  fill_closed_streams();
  handle_signals();
  on_fatal_error([](const Failure& failure) {
    restore_terminal();
    report(failure);
  });
  try {
    const int exit_code = run_role(program, arguments);
    restore_terminal();
    return exit_code;
  } catch (...) {
    restore_terminal();
    return report(program.reword(current_failure()));
  }
}

}  // namespace shardlm
