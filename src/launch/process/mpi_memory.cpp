#include "launch/process/mpi_memory.h"

#include <unistd.h>

#include <fmt/format.h>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <thread>
#include <vector>

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view shared_memory = "/dev/shm/";
constexpr std::string_view mpich_files = "/dev/shm/mpich_";
// UCX unlinks its own, unless it is ended while it makes one.
constexpr std::string_view ucx_files = "/dev/shm/ucx_shm_posix_";

bool is_mpi_file(std::string_view path) {
  return path.starts_with(mpich_files) || path.starts_with(ucx_files);
}

// The folder may go at any moment.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone); entry != fs::end(entry); entry.increment(gone)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::set<std::string> all_mpi_files() {
  std::set<std::string> files;
  for (const fs::path& file : entries_of(shared_memory)) {
    if (is_mpi_file(file.native())) files.insert(file);
  }
  return files;
}

// Open or mapped, by the process with that folder in /proc.
std::set<std::string> mpi_files_of(const fs::path& process) {
  std::set<std::string> files;
  const auto add_named_in = [&](const std::string& text) {
    const std::string path = text.substr(std::min(text.find(shared_memory), text.size()));
    if (is_mpi_file(path)) files.insert(path);
  };
  for (const fs::path& descriptor : entries_of(process / "fd")) {
    std::error_code gone;
    add_named_in(fs::read_symlink(descriptor, gone));
  }
  std::ifstream mappings(process / "maps");
  for (std::string mapping; std::getline(mappings, mapping);) {
    add_named_in(mapping);
  }
  return files;
}

// Returns whether any other is in use.
bool unlink_unused(const std::set<std::string>& spared) {
  std::set<std::string> unused = all_mpi_files();
  std::erase_if(unused, [&](const std::string& file) { return spared.contains(file); });
  if (unused.empty()) return false;
  bool is_any_used = false;
  for (const fs::path& process : entries_of("/proc")) {
    for (const std::string& file : mpi_files_of(process)) {
      if (unused.erase(file) > 0) is_any_used = true;
    }
  }
  for (const std::string& file : unused) {
    unlink(file.c_str());
  }
  return is_any_used;
}

}  // namespace

void unlink_own_mpich_memory() {
  for (const std::string& file : mpi_files_of("/proc/self")) {
    if (file.starts_with(mpich_files)) unlink(file.c_str());
  }
}

void unlink_mpi_memory(pid_t process) {
  for (const std::string& file : mpi_files_of(fmt::format("/proc/{}", process))) {
    unlink(file.c_str());
  }
}

MpiMemorySweep::MpiMemorySweep() : earlier_(all_mpi_files()) {}

MpiMemorySweep::~MpiMemorySweep() {
  // Our ranks may still be dying. A file that stays in use is another job's.
  for (int tries = 0; tries < 5 && unlink_unused(earlier_); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace shardlm
