#include "cli/launch/mpi_launcher.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "cli/launch/lifeline.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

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

bool can_run(const fs::path& program) {
  return access(program.c_str(), X_OK) == 0;
}

}  // namespace

fs::path own_program() {
  return fs::read_symlink("/proc/self/exe");
}

fs::path find_mpiexec() {
  const fs::path built_with = SHARDLM_MPIEXEC;
  const fs::path name = built_with.has_filename() ? built_with.filename() : "mpiexec";
  for (const fs::path& known : {own_program().parent_path() / name, built_with}) {
    if (can_run(known)) return known;
  }
  const char* search_path = std::getenv("PATH");
  std::istringstream folders(search_path != nullptr ? search_path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (const fs::path found = fs::path(folder) / "mpiexec"; can_run(found)) return found;
  }
  return "mpiexec";
}

std::optional<fs::path> find_hydra_proxy() {
  std::error_code missing;
  const fs::path launcher = fs::canonical(find_mpiexec(), missing);
  fs::path proxy = launcher.parent_path() / "hydra_pmi_proxy";
  // One folder may hold the launchers of several MPIs.
  if (launcher.extension() != ".hydra" || !can_run(proxy)) return std::nullopt;
  return proxy;
}

Invocation local_job(int ranks, const std::string& lifeline_address, const std::string& title) {
  Invocation job{.environment = own_environment()};
  job.environment[lifeline_variable] = lifeline_address;
  job.environment.insert(default_settings.begin(), default_settings.end());
  if (ranks > 1) {
    job.command = {find_mpiexec(), "-n", std::to_string(ranks)};
    // When a rank dies we end the others ourselves, after a server has told its clients.
    if (find_hydra_proxy()) job.command.insert(job.command.begin() + 1, "-disable-auto-cleanup");
  }
  job.command.insert(job.command.end(), {own_program(), title});
  return job;
}

}  // namespace shardlm
