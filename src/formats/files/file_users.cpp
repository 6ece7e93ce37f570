#include "formats/files/file_users.h"

#include <unistd.h>

#include <charconv>
#include <fstream>

#include "formats/files/folder_entries.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

bool uses_any(const fs::path& process, const std::set<fs::path>& files) {
  std::error_code gone;
  for (const fs::path& descriptor : entries_of(process / "fd")) {
    if (files.contains(fs::read_symlink(descriptor, gone))) return true;
  }
  std::ifstream maps(process / "maps");
  for (std::string line; std::getline(maps, line);) {
    const size_t path = line.find('/');
    if (path != std::string::npos && files.contains(line.substr(path))) return true;
  }
  return false;
}

}  // namespace

std::optional<FileUser> find_user_of(const std::set<fs::path>& files) {
  for (const fs::path& process : entries_of("/proc")) {
    const std::string name = process.filename();
    FileUser user;
    std::from_chars(name.data(), name.data() + name.size(), user.process);
    if (user.process == 0 || user.process == getpid() || !uses_any(process, files)) continue;
    std::getline(std::ifstream(process / "comm"), user.program);
    return user;
  }
  return std::nullopt;
}

}  // namespace shardlm
