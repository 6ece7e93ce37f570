#include "cli/commands.h"
#include "cli/program.h"
#include "launch/process/mpi_runtime.h"

namespace {

[[gnu::used, gnu::section(".preinit_array")]]
constexpr auto before_libraries_start = &shardlm::restart_without_memory_hooks;

}  // namespace

int main(int argc, char** argv) {
  return shardlm::run_program(shardlm::all_commands(), {argv + 1, argv + argc});
}
