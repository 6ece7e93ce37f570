#include "launch/process/mpi_runtime.h"

#include <sys/auxv.h>
#include <unistd.h>

#include <fmt/format.h>
#include <array>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <string>
#include <string_view>
#include <thread>

#include "base/descriptor.h"
#include "comm/exchange.h"
#include "comm/mpi/mpi_communicator.h"
#include "comm/mpi/mpi_group.h"
#include "launch/process/mpi_memory.h"
#include "launch/watch/waiting.h"

namespace shardlm {
namespace {

// A global, because a signal handler can reach nothing else.
struct sigaction action_before_delay{};

// MPICH 5.0.2 writes through a null request when it sends to a rank that died on another host. The
// thread that faults is held, while the others answer a server's clients and name the lost rank.
void delay_crashes() {
  struct sigaction action{};
  action.sa_handler = [](int signal) {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    sigaction(signal, &action_before_delay, nullptr);
    raise(signal);
  };
  sigaction(SIGSEGV, &action, &action_before_delay);
}

// Hydra's proxy on a host that is cut off would wait for mpiexec until TCP gives up.
void end_stranded_proxy() {
  const pid_t parent = getppid();
  std::error_code unknown;
  const auto program = std::filesystem::read_symlink(fmt::format("/proc/{}/exe", parent), unknown);
  if (program.filename() == "hydra_pmi_proxy") kill(parent, SIGKILL);
}

}  // namespace

void restart_without_memory_hooks(int /*argument_count*/, char** arguments, char** environment) {
  // The C library is not initialized yet: there is no getenv(), and we keep off the heap.
  std::array<const char*, 4096> extended{"UCX_MEM_EVENTS=no"};
  for (size_t index = 0; environment[index] != nullptr; ++index) {
    if (std::string_view(environment[index]).starts_with("UCX_MEM_EVENTS=")) return;
    if (index + 2 >= extended.size()) return;
    extended[index + 1] = environment[index];
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the kernel hands over the path.
  const auto* path = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  // If this fails, we only start more slowly.
  execve(path, arguments, const_cast<char* const*>(extended.data()));
}

int start_mpi() {
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
  int ranks = 0;
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
  return ranks;
}

std::unique_ptr<Communicator> open_world() {
  std::unique_ptr<Communicator> world = mpi_communicator(MPI_COMM_WORLD);
  world->barrier();
  unlink_own_mpich_memory();
  if (!is_on_one_host(*world)) delay_crashes();
  return world;
}

void finish_mpi(std::unique_ptr<Communicator> world) {
  world.reset();
  MPI_Finalize();
}

void abort_job(int exit_code) {
  silence(STDERR_FILENO);
  unlink_mpi_memory(getpid());
  // The launcher may be out of reach.
  const std::jthread deadline = start_deadline(std::chrono::seconds(1), [exit_code] {
    end_stranded_proxy();
    _exit(exit_code);
  });
  MPI_Abort(MPI_COMM_WORLD, exit_code);
  _exit(exit_code);
}

}  // namespace shardlm
