#include "cli/launch/supervised_rank.h"

#include <unistd.h>

#include <fmt/format.h>
#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "cli/command_line.h"
#include "cli/failure.h"
#include "cli/launch/lifeline.h"
#include "cli/launch/mpi_runtime.h"
#include "cli/launch/rank.h"
#include "cli/output.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// Whatever the main thread is doing, the rank must not outlive its supervisor.
void exit_when_broken(const std::shared_ptr<const Lifeline>& lifeline,
                      const std::future<void>& mpi_started) {
  lifeline->wait_until_broken();
  // Ranks that end half-way through MPI's start could leave its shared memory behind.
  mpi_started.wait_for(1s);
  unlink_mpi_memory(getpid());
  _exit(exit_failure);
}

std::unique_ptr<Communicator> join_ranks(int ranks) {
  if (ranks == 1) return single_communicator();
  std::unique_ptr<Communicator> world = start_mpi();
  if (world->size() != ranks) {
    throw InputError(
        "--ranks: mpiexec started {} processes, but MPI joined {}. Put the mpiexec of the MPI "
        "that shardlm was built with first on PATH",
        ranks, world->size());
  }
  return world;
}

void adopt_streams(std::vector<Descriptor> streams, int rank) {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (rank == 0 || stream == STDERR_FILENO) {
      check_system(dup2(streams.at(stream).number(), stream), "take over the user's streams");
    } else {
      silence(stream);
    }
  }
}

}  // namespace

int run_supervised_rank(const Commands& commands, const std::string& lifeline_address) {
  std::optional<Lifeline> connection = Lifeline::connect_to(lifeline_address);
  std::optional<Assignment> assignment;
  if (connection) assignment = connection->receive_assignment();
  if (!assignment) {
    throw Failure(exit_failure, fmt::format("{} is set, but no job is there", lifeline_variable));
  }
  const auto lifeline = std::make_shared<const Lifeline>(std::move(*connection));
  std::promise<void> mpi_started;
  std::thread(exit_when_broken, lifeline, mpi_started.get_future()).detach();

  std::unique_ptr<Communicator> world;
  try {
    world = join_ranks(assignment->ranks);
    mpi_started.set_value();
    lifeline->send_report({Report::Kind::started, world->rank()});
    adopt_streams(std::move(assignment->streams), world->rank());

    auto* command = dynamic_cast<JobCommand*>(parse_command_line(commands, assignment->arguments));
    invariant(command != nullptr, "only a subcommand with ranks starts any");
    const std::string result = run_as_rank(*command, *world, assignment->note);
    if (world->rank() == 0) append_to(assignment->result, result);
    flush_output();
  } catch (...) {
    const bool has_peers = world && world->size() > 1;
    const Failure failure =
        current_failure(has_peers ? std::optional(world->rank()) : std::nullopt);
    lifeline->send_report({Report::Kind::failed, failure.exit_code(), failure.what()});
    // The others may be waiting for us, so there is no orderly way out of MPI.
    lifeline->wait_until_broken();
    _exit(failure.exit_code());
  }

  lifeline->send_report({Report::Kind::finished});
  if (assignment->ranks > 1) finish_mpi(std::move(world));
  return 0;
}

}  // namespace shardlm
