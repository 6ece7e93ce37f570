// Finds a process that has a file open or mapped.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

namespace shardlm {

struct FileUser {
  int process = 0;
  std::string program;
};

// The paths are canonical. It sees only the other processes of this host that we may inspect.
std::optional<FileUser> find_user_of(const std::set<std::filesystem::path>& files);

}  // namespace shardlm
