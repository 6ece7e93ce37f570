// Lists a folder that other processes may be changing.
#pragma once

#include <filesystem>
#include <vector>

namespace shardlm {

// None if it is missing, or closed to us.
inline std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

}  // namespace shardlm
