// The folder that a run writes to: its lock, what may be replaced there, and that hosts share it.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>

#include "base/descriptor.h"
#include "comm/communicator.h"
#include "runtime/console.h"
#include "train/trainer.h"

namespace shardlm {

// Keeps other runs out of a folder. The lock ends with the process, however that ends.
class FolderLock {
 public:
  // Creates the folder if need be. Throws InputError if that fails, or if another process still has
  // the lock after `patience`.
  FolderLock(const std::filesystem::path& folder, std::chrono::seconds patience,
             const Console& console);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  // A folder that it created and that is still empty goes too.
  ~FolderLock();

  // Apart from the lock's own file.
  bool is_folder_empty() const;

 private:
  bool try_to_lock(const Console& console);

  std::filesystem::path folder_;
  bool has_created_folder_ = false;
  Descriptor file_;
};

// Creates and locks the job's output, and changes nothing in it. Throws InputError if the run would
// replace something unasked, or one of its own inputs.
std::unique_ptr<FolderLock> claim_output(
    const TrainingJob& job, const Console& console,
    const std::optional<std::filesystem::path>& deepspeed_file = {});

// Collective. Checks that every host will write its checkpoints to one folder, whose lock rank 0's
// host must hold. Throws an InputError that names the rank and its host.
void check_shared_output(Communicator& communicator, const std::filesystem::path& output);

}  // namespace shardlm
