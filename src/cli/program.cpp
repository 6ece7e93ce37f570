#include "cli/program.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/memory.h"
#include "cli/advice.h"
#include "cli/command_line.h"
#include "cli/rank.h"
#include "launch/failure.h"
#include "launch/last_resort.h"
#include "launch/lifeline.h"
#include "launch/output.h"
#include "launch/outside_launcher.h"
#include "launch/relay.h"
#include "launch/signals.h"
#include "launch/ssh.h"
#include "launch/supervised_rank.h"
#include "launch/supervisor.h"

namespace shardlm {
namespace {

// The ranks check that the model fits, but must first get that far without being killed.
void check_room_for(int ranks) {
  constexpr int64_t least_rank_bytes = 24 * mebibyte;
  const MemoryBudget budget = host_memory_budget();
  if (ranks * least_rank_bytes <= budget.available_bytes) return;
  throw InputError(
      "not enough memory for {} ranks: {} allows {} MiB more, in which at most {} would fit, with "
      "no model",
      ranks, budget.limited_by, budget.available_bytes / mebibyte,
      budget.available_bytes / least_rank_bytes);
}

class OwnLauncher final : public Launcher {
 public:
  explicit OwnLauncher(const std::vector<std::string>& arguments) : arguments_(arguments) {}

  std::string run_job(JobCommand& command, const std::string& note) override {
    if (command.job.cut.follows_nodes && command.job.device != DeviceKind::cpu) {
      throw InputError("--ranks auto is for CPUs; give the number of GPUs");
    }
    const HostFlags& hosts = command.job.hosts;
    if (command.job.cut.follows_nodes && !hosts.listed.empty()) {
      throw InputError("--ranks auto is for one host. Give each a count, as in --hosts a:2,b:1");
    }
    const int ranks = hosts.rank_count(command.job.cut.rank_count());
    if (ranks == 1 && hosts.listed.empty())
      return run_as_rank(command, *single_communicator(), note);
    return run_fresh_job(command, note, ranks);
  }

  std::string run_fresh_job(JobCommand& command, const std::string& note, int ranks) override {
    const HostFlags& flags = command.job.hosts;
    JobRequest request{.orders = {ranks, arguments_, note},
                       .flags = flags,
                       .hosts = flags.deal(ranks),
                       .passes_on_sigterm = command.saves_on_sigterm()};
    check_room_for(request.hosts.empty() ? ranks : request.hosts.front().ranks);
    if (!request.hosts.empty()) request.own_address = check_hosts(flags, request.hosts);
    flush_output();
    return supervise_job(request);
  }

  bool is_first_process() const override { return true; }
  std::optional<int> outside_ranks() const override { return std::nullopt; }

 private:
  const std::vector<std::string>& arguments_;
};

// Otherwise the next file that we open would take a closed stream's number, and get its text.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

int play_part(const Commands& commands, const std::vector<std::string>& arguments) {
  if (const std::optional<int> exit_code = play_relay_part(arguments)) return *exit_code;
  if (const char* address = std::getenv(lifeline_variable)) {
    return run_supervised_rank(commands, address);
  }
  if (const std::optional<Task> task = outside_task()) {
    return run_outside_rank(commands, arguments, *task);
  }
  OwnLauncher launcher(arguments);
  if (Command* command = parse_command_line(commands, arguments)) command->run(launcher);
  flush_output();
  return 0;
}

}  // namespace

int run_program(const Commands& commands, const std::vector<std::string>& arguments) {
  fill_closed_streams();
  handle_signals();
  set_last_resort([](const Failure& failure) {
    restore_terminal();
    report(failure);
  });
  try {
    const int exit_code = play_part(commands, arguments);
    restore_terminal();
    return exit_code;
  } catch (...) {
    restore_terminal();
    return report(
        with_usable_advice(current_failure(), arguments.empty() ? "" : arguments.front()));
  }
}

}  // namespace shardlm
