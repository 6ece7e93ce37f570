// Keeps other shardlm processes out of the folder that a subcommand writes to.
#pragma once

#include <chrono>
#include <filesystem>
#include <string_view>

#include "base/descriptor.h"

namespace shardlm {

// NFS locks only what is open for writing, which rules out the folder itself.
constexpr std::string_view lock_name = ".shardlm-lock";

// The lock ends with the process, however that ends.
class FolderLock {
 public:
  // Creates the folder if need be. Throws InputError if that fails, or if another process still has
  // the lock after `patience`.
  FolderLock(const std::filesystem::path& folder, std::chrono::seconds patience);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  // A folder that it created and that is still empty goes too.
  ~FolderLock();

  // Apart from the lock's own file.
  bool is_folder_empty() const;

 private:
  bool try_to_lock();

  std::filesystem::path folder_;
  bool has_created_folder_ = false;
  Descriptor file_;
};

}  // namespace shardlm
