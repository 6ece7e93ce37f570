// Whether a run's saves will fit on its disk, found out before the first update.
#pragma once

#include <cstdint>
#include <filesystem>

namespace shardlm {

struct DiskDemand {
  // Each is written whole before the one that it replaces is deleted.
  int64_t checkpoint_bytes = 0;
  int64_t export_bytes = 0;
  // What the folder has of each already.
  int64_t old_checkpoint_bytes = 0;
  int64_t old_export_bytes = 0;
  int64_t log_bytes = 0;
  // Before the run's end, too.
  bool saves_meanwhile = false;
  bool exports_meanwhile = false;
  // Then it does both whatever --save-every says.
  bool keeps_best = false;

  // The most that the folder ever holds beyond what it holds now.
  int64_t peak_bytes() const;
};

bool has_disk_room(const std::filesystem::path& output, const DiskDemand& demand);

// Throws InputError, with the room needed and the room there is.
void check_disk_room(const std::filesystem::path& output, const DiskDemand& demand);

// Throws the WriteError that writing so large a file would meet, under `ulimit -f`.
void check_file_size_limit(const std::filesystem::path& file, int64_t bytes);

}  // namespace shardlm
