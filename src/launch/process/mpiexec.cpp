#include "launch/process/mpiexec.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "launch/hosts/network.h"
#include "launch/watch/sockets.h"

// The bytes of preload/loopback.cpp's library, so that the program needs no file beside it.
asm(".pushsection .rodata\n"
    "shardlm_loopback_begin: .incbin \"" SHARDLM_LOOPBACK_LIBRARY
    "\"\n"
    "shardlm_loopback_end:\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char shardlm_loopback_begin[];
extern "C" [[gnu::visibility("hidden")]] const char shardlm_loopback_end[];

namespace shardlm {
namespace {

namespace fs = std::filesystem;

using Setting = std::pair<const char*, const char*>;

// For ranks that are all on one host. Here and below, the user's own settings win.
constexpr auto off_the_network = std::to_array<Setting>({
    // Probing network adapters is also most of MPI's start-up.
    {"UCX_TLS", "self,sm"},
    {"FI_TCP_IFACE", "lo"},
    {"FI_SOCKETS_IFACE", "lo"},
    {"OMPI_MCA_btl", "^tcp"},
    {"NCCL_SOCKET_IFNAME", "lo"},
});

// For ranks that we start here, and that bind themselves.
constexpr auto default_settings = std::to_array<Setting>({
    // UCX's warnings would land among the results.
    {"UCX_LOG_FILE", "stderr"},
    // Inside a batch allocation, MPICH would spread the ranks over its hosts.
    {"HYDRA_RMK", "user"},
    {"HYDRA_LAUNCHER", "fork"},
    // Open MPI 4 and 5 bind ranks, and refuse more of them than cores.
    {"OMPI_MCA_hwloc_base_binding_policy", "none"},
    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
    {"PRTE_MCA_hwloc_default_binding_policy", "none"},
    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
});

bool can_run(const fs::path& program) {
  return access(program.c_str(), X_OK) == 0;
}

void keep_hydra_to_loopback(Environment& environment) {
  static const Descriptor library = memory_file({shardlm_loopback_begin, shardlm_loopback_end});
  const fs::path path = fs::canonical("/proc/self") / "fd" / std::to_string(library.number());
  std::string& preloaded = environment["LD_PRELOAD"];
  preloaded = preloaded.empty() ? path.string() : path.string() + ':' + preloaded;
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

Invocation local_job(const JobRequest& request, const std::string& address) {
  Invocation job{.environment = own_environment()};
  job.environment[supervisor_variable] = address;
  // An interactive shell of Slurm's has these, for a job that is not ours.
  std::erase_if(job.environment, [](const auto& variable) {
    return variable.first.starts_with("PMI_") || variable.first.starts_with("PMIX_");
  });
  job.environment.insert(off_the_network.begin(), off_the_network.end());
  job.environment.insert(default_settings.begin(), default_settings.end());
  if (request.ranks > 1) {
    job.command = {find_mpiexec(), "-n", std::to_string(request.ranks)};
    if (find_hydra_proxy()) {
      // When a rank dies we end the others ourselves, after a server has told its clients.
      job.command.insert(job.command.begin() + 1,
                         {"-disable-auto-cleanup", "-localhost", loopback_address});
      keep_hydra_to_loopback(job.environment);
    }
  }
  job.command.insert(job.command.end(), {own_program(), request.arguments.front()});
  return job;
}

void keep_rank_off_the_network() {
  for (const auto& [name, value] : off_the_network) {
    setenv(name, value, /*replace=*/0);
  }
}

}  // namespace shardlm
