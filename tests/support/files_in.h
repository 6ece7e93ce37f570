// Lists what a test has left in a folder.
#pragma once

#include <filesystem>
#include <set>
#include <string>

namespace shardlm {

// Those in folders below it too, by their paths from `folder`.
inline std::set<std::string> files_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

}  // namespace shardlm
