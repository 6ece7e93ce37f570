// Finds the files that a path to data stands for: itself, a folder's shards, or a pattern's
// matches.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace shardlm {

// It picks among the splits of a folder.
enum class DataUse : uint8_t { training, evaluation };

struct DataPaths {
  struct File {
    std::filesystem::path path;
    // One of several that a path stands for, which may then have no rows.
    bool is_shard = false;
  };

  // In the order of the paths, and for each by their names.
  std::vector<File> files;
  // What was left out of a folder, though it looks like data.
  std::vector<std::string> notices;
};

// Throws InputError where a folder leaves in doubt which files are meant. It opens no file.
DataPaths find_data_files(std::span<const std::filesystem::path> paths, DataUse use);

}  // namespace shardlm
