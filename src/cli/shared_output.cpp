#include "cli/shared_output.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#include "base/error.h"
#include "cli/folder_lock.h"
#include "comm/exchange.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A network file system may be slow to show what another host wrote.
constexpr auto sharing_patience = 3s;

bool shows_mark(const fs::path& output, const std::string& mark) {
  const auto deadline = std::chrono::steady_clock::now() + sharing_patience;
  while (true) {
    // Opening the folder makes NFS forget that the file was not there.
    std::error_code missing;
    const fs::directory_iterator listing(output, missing);
    std::string seen;
    std::ifstream(output / lock_name) >> seen;
    if (seen == mark) return true;
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(100ms);
  }
}

}  // namespace

void check_shared_output(Communicator& communicator, const fs::path& output) {
  if (is_on_one_host(communicator)) return;
  wait_for_hosts(communicator);
  std::string mark;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    std::random_device entropy;
    mark = std::to_string(std::uniform_int_distribution<uint64_t>()(entropy));
    std::ofstream file(output / lock_name);
    file << mark;
    file.close();
    if (!file) {
      throw InputError("--output {}: cannot be written: {}", output.string(), std::strerror(errno));
    }
  });
  broadcast_sequence(communicator, mark, 0);
  agree(communicator, [&] {
    if (shows_mark(output, mark)) return;
    throw InputError(
        "--output {} is not the folder that rank 0 writes to. Checkpoints need a file system that "
        "all hosts share, such as NFS, at the same path on each",
        fs::absolute(output).string());
  });
}

}  // namespace shardlm
