#include <csignal>
#include <string>
#include <vector>

#include "base/error.h"
#include "cli/command_line.h"
#include "cli/commands.h"
#include "cli/failure.h"
#include "cli/launch/rank.h"

namespace shardlm {
namespace {

class OneRankLauncher final : public Launcher {
 public:
  std::string run_job(JobCommand& command, const std::string& note) override {
    return run_fresh_job(command, note, command.job.cut.rank_count().value_or(1));
  }
  std::string run_fresh_job(JobCommand& command, const std::string& note, int ranks) override {
    if (ranks != 1) throw InputError("--ranks: this build runs one rank only");
    return run_as_rank(command, *single_communicator(), note);
  }
  bool is_first_process() const override { return true; }
};

}  // namespace
}  // namespace shardlm

int main(int argc, char** argv) {
  using namespace shardlm;
  std::signal(SIGPIPE, SIG_IGN);
  try {
    const Commands commands = all_commands();
    OneRankLauncher launcher;
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (Command* command = parse_command_line(commands, arguments)) command->run(launcher);
    return 0;
  } catch (...) {
    return report(current_failure());
  }
}
