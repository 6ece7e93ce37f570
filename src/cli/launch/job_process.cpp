#include "cli/launch/job_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "cli/launch/lifeline.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// For ranks that all run here and bind themselves. The user's own settings win.
constexpr std::array<std::pair<const char*, const char*>, 8> default_settings{{
    // Probing network adapters is most of MPI's start-up.
    {"UCX_TLS", "self,sm"},
    // Its warnings would land among the results.
    {"UCX_LOG_FILE", "stderr"},
    // Inside a batch allocation, MPICH would spread the ranks over its hosts.
    {"HYDRA_RMK", "user"},
    {"HYDRA_LAUNCHER", "fork"},
    // Open MPI 4 and 5 bind ranks, and refuse more of them than cores.
    {"OMPI_MCA_hwloc_base_binding_policy", "none"},
    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
    {"PRTE_MCA_hwloc_default_binding_policy", "none"},
    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
}};

std::vector<std::string> job_environment(const std::string& lifeline_address) {
  std::vector<std::string> variables{fmt::format("{}={}", lifeline_variable, lifeline_address)};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    variables.emplace_back(*variable);
  }
  for (const auto& [name, value] : default_settings) {
    if (std::getenv(name) == nullptr) variables.push_back(fmt::format("{}={}", name, value));
  }
  return variables;
}

std::vector<std::string> job_command(int ranks, const std::string& title) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  if (ranks == 1) return {self, title};
  // The launcher of the MPI that we were built with is the one sure to suit it.
  const char* mpiexec = access(SHARDLM_MPIEXEC, X_OK) == 0 ? SHARDLM_MPIEXEC : "mpiexec";
  return {mpiexec, "-n", std::to_string(ranks), self, title};
}

std::vector<char*> null_ended(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t index = 0; index < strings.size(); ++index) {
    pointers[index] = strings[index].data();
  }
  return pointers;
}

pid_t spawn(std::vector<std::string> command, std::vector<std::string> environment, int output) {
  const std::vector<char*> arguments = null_ended(command);
  const std::vector<char*> variables = null_ended(environment);

  posix_spawn_file_actions_t files{};
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);

  sigset_t none{};
  sigemptyset(&none);
  posix_spawnattr_t attributes{};
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);

  pid_t process = 0;
  const int error =
      posix_spawnp(&process, arguments[0], &files, &attributes, arguments.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw std::runtime_error(
        fmt::format("cannot start the ranks with {}: {}", command[0], std::strerror(error)));
  }
  return process;
}

}  // namespace

JobProcess::JobProcess(int ranks, const std::string& lifeline_address, const std::string& title)
    : process_(
          spawn(job_command(ranks, title), job_environment(lifeline_address), output_.number())) {}

JobProcess::~JobProcess() {
  wait_for_end(2s);
  if (has_ended()) return;
  kill(-process_, SIGKILL);
  wait_for_end(2s);
}

bool JobProcess::has_ended() {
  if (!has_ended_) has_ended_ = waitpid(process_, nullptr, WNOHANG) != 0;
  return has_ended_;
}

void JobProcess::wait_for_end(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!has_ended() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

std::string JobProcess::output_summary() const {
  constexpr size_t longest = 600;
  std::istringstream words(contents_of(output_));
  std::string summary;
  for (std::string word; summary.size() < longest && words >> word;) {
    const bool is_decoration = word.find_first_not_of("=-*") == std::string::npos;
    if (!is_decoration) summary += (summary.empty() ? "" : " ") + word;
  }
  return summary;
}

}  // namespace shardlm
