#include "launch/outside_launcher.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/host_name.h"
#include "comm/exchange.h"
#include "launch/deadline.h"
#include "launch/failure.h"
#include "launch/faults.h"
#include "launch/mpi_launcher.h"
#include "launch/mpi_runtime.h"
#include "launch/network.h"
#include "launch/output.h"
#include "launch/roll_call.h"
#include "launch/watchdog.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// How long a rank that has failed listens for others that have.
constexpr auto listening_time = 1s;
constexpr int failure_tag = 1;

void run_command(const Program& program, Communicator& world) {
  program.run_command(&world);
  flush_output();
  world.broadcast_when_ready({}, 0);
  world.barrier();
}

// Tells every rank that this one has failed. Returns the exit codes of those that say the same.
// The communicator is out of step by now, but it works on a copy and leaves MPI_COMM_WORLD free.
std::map<int, int> exchange_failures(const Communicator& world, const int& exit_code) {
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank == world.rank()) continue;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(&exit_code, 1, MPI_INT, rank, failure_tag, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
  }

  std::map<int, int> failed{{world.rank(), exit_code}};
  const auto deadline = std::chrono::steady_clock::now() + listening_time;
  while (std::ssize(failed) < world.size() && std::chrono::steady_clock::now() < deadline) {
    int has_arrived = 0;
    MPI_Status status{};
    MPI_Iprobe(MPI_ANY_SOURCE, failure_tag, MPI_COMM_WORLD, &has_arrived, &status);
    if (has_arrived == 0) {
      std::this_thread::sleep_for(1ms);
      continue;
    }
    MPI_Recv(&failed[status.MPI_SOURCE], 1, MPI_INT, status.MPI_SOURCE, failure_tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
  }
  return failed;
}

// If one rank simply exited, the launcher would kill the rest and report their fate instead.
int end_job(std::unique_ptr<Communicator> world, std::optional<Watchdog>& watchdog,
            const Failure& failure) {
  if (watchdog) watchdog->announce(failure);
  const int own_exit_code = failure.exit_code();
  const std::map<int, int> failed = exchange_failures(*world, own_exit_code);
  const auto [lowest, exit_code] = *failed.begin();
  const bool is_lowest = lowest == world->rank();
  if (is_lowest) report(failure);

  // Any other failure may have left a collective half done.
  const auto is_bad_input = [](const auto& rank) { return rank.second == exit_bad_input; };
  if (std::ranges::count_if(failed, is_bad_input) < world->size()) {
    // An abort can overtake the message. The other ranks abort only if the lowest does not.
    std::this_thread::sleep_for(is_lowest ? 200ms : 3 * listening_time);
    abort_job(exit_code);
  }
  if (watchdog) watchdog->retire();
  finish_mpi(std::move(world));
  return exit_code;
}

// MPI cannot tell who is missing, so every task that waits says so.
[[noreturn]] void give_up_start(Task task, double timeout_s) {
  const std::string own =
      fmt::format("task {} of {} on {}", task.index, task.count, own_host_name());
  print_log(error_line(
      {exit_failure,
       task.index != 0
           ? own + " was waiting for the others"
           : fmt::format("the ranks did not start in {} s (--start-timeout). This is {}; any task "
                         "that does not report here never ran. {}",
                         timeout_s, own, network_advice)}));
  unlink_mpi_memory(getpid());
  // The launcher may kill the others as soon as one exits.
  std::this_thread::sleep_for(listening_time);
  _exit(exit_failure);
}

// For an error that every task has before there is a communicator.
int refuse_together(Task task, const std::string& message) {
  finish_mpi(nullptr);
  if (task.speaks_for_all) throw InputError(message);
  // The launcher may kill the first task as soon as another exits.
  std::this_thread::sleep_for(listening_time);
  return exit_bad_input;
}

// The flags bear on how MPI starts, but an error in them has to wait until it has.
struct EarlyParse {
  bool has_work = true;
  HostSettings flags;
  std::exception_ptr error;

  EarlyParse(const Program& program, const std::vector<std::string>& arguments) {
    try {
      const std::optional<HostSettings> settings = program.parse(arguments);
      has_work = settings.has_value();
      if (settings) flags = *settings;
      if (flags.interface) use_interface(*flags.interface);
    } catch (...) {
      error = std::current_exception();
    }
  }
};

}  // namespace

int run_outside_rank(const Program& program, const std::vector<std::string>& arguments, Task task) {
  if (task.count == 1) {
    if (program.parse(arguments)) run_command(program, *single_communicator());
    return 0;
  }
  if (task.index != 0) {
    silence(STDIN_FILENO);
    silence(STDOUT_FILENO);
  }
  const EarlyParse parsed(program, arguments);
  // It was --help or --version.
  if (!parsed.has_work) return 0;
  if (task.has_one_host) keep_rank_off_the_network();
  const HostSettings& flags = parsed.flags;
  std::optional<Deadline> deadline(std::in_place, flags.start_timeout(),
                                   [&] { give_up_start(task, flags.start_timeout_s); });
  if (const int joined = start_mpi(); joined != task.count) {
    return refuse_together(
        task, fmt::format("the launcher started {} tasks, but MPI joined {}. Use the mpiexec of "
                          "the MPI that shardlm was built with, or give srun an --mpi that it "
                          "speaks (pmi2 for MPICH, pmix for Open MPI)",
                          task.count, joined));
  }
  RollCall roll = call_roll(arguments);
  if (!roll.objection.empty()) return refuse_together(task, roll.objection);
  std::unique_ptr<Communicator> world = open_world();
  const std::string own_host = world->host_of(world->rank()) != 0 ? roll.hosts[world->rank()] : "";
  if (is_on_one_host(*world)) std::ranges::fill(roll.hosts, "");

  std::optional<Watchdog> watchdog;
  try {
    watchdog.emplace(*world, roll.hosts, parsed.error ? HostSettings{} : flags,
                     program.fail_requests);
    deadline.reset();
    if (parsed.error) std::rethrow_exception(parsed.error);
    run_command(program, *world);
  } catch (...) {
    const Failure failure = program.reword(current_failure(world->rank(), own_host));
    return end_job(std::move(world), watchdog, failure);
  }
  watchdog->retire();
  // The work is done, so it is no failure if a host is lost now.
  deadline.emplace(flags.host_timeout(), [] { abort_job(0); });
  finish_mpi(std::move(world));
  return 0;
}

}  // namespace shardlm
