// A run's state on disk. Tensors are stored by name and element range, so any number of ranks can
// read what any other number wrote. Nothing here communicates: the caller orders the three steps
// of saving, each of which throws WriteError if the disk is full.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "device/device.h"
#include "train/run_history.h"

namespace shardlm {

// Consecutive elements of a named f32 tensor of state. Over all ranks, slices cover it once.
struct StateSlice {
  std::string name;
  int64_t total_elements = 0;
  Range elements;
  // On the device: [1, elements], which may be none.
  Tensor values;
};

struct RunState {
  int64_t steps_done = 0;
  // The settings that a resumed run must share, each under its flag's name.
  std::map<std::string, std::string> identity;
  // The run had not ended, so the export beside this checkpoint is not a finished model.
  bool has_interim_export = false;
  // Empty in the checkpoints of earlier versions.
  RunHistory history;
};

// At most what write_checkpoint_shard() takes of the disk.
int64_t shard_bytes(std::span<const StateSlice> slices);
// What the checkpoints in `output` take of it, unfinished ones too.
int64_t checkpoint_bytes_in(const std::filesystem::path& output);

std::filesystem::path checkpoints_in(const std::filesystem::path& output);

// Names a folder that no other save has, not even one of the same step. The ranks that neither
// begin nor commit touch no other, so one that outlives its job cannot harm the next job's files.
struct UnfinishedSave {
  int64_t steps_done = 0;
  int64_t id = 0;
};

// First, on one rank: clears away what interrupted saves left.
UnfinishedSave begin_checkpoint(const std::filesystem::path& output, int64_t steps_done);
// Then on every rank. It takes a few MiB of memory, and returns the shard's checksum.
uint64_t write_checkpoint_shard(const std::filesystem::path& output, UnfinishedSave save, int rank,
                                Queue& queue, std::span<const StateSlice> slices);
// Last, on one rank, with each rank's checksum: makes the checkpoint the current one at a stroke,
// then deletes the older ones but for the folder `spared`.
void commit_checkpoint(const std::filesystem::path& output, UnfinishedSave save,
                       const RunState& state, std::span<const uint64_t> checksums,
                       const std::filesystem::path& spared = {});
// In its place, on any rank, if one could not write: gives the space back.
void abandon_checkpoint(const std::filesystem::path& output, UnfinishedSave save);

// Those of every job, so only for the rank that begins and commits.
void discard_unfinished_checkpoints(const std::filesystem::path& output);

// As commit_checkpoint() does at its end.
void remove_older_checkpoints(const std::filesystem::path& output,
                              const std::filesystem::path& spared);

// Makes that folder the current checkpoint again.
void remove_checkpoints_after(const std::filesystem::path& output,
                              const std::filesystem::path& folder);

class SavedCheckpoint {
 public:
  virtual ~SavedCheckpoint() = default;

  virtual const RunState& state() const = 0;
  virtual const std::filesystem::path& folder() const = 0;

  // Reads one rank's share of the files, and throws InputError if one is not as it was saved.
  // Format 1 has no checksums to tell that by.
  virtual void verify(int rank, int ranks) const = 0;

  // Throws InputError unless the checkpoint has such a tensor, of `total_elements`.
  virtual void read(const std::string& name, int64_t total_elements, int64_t first_element,
                    std::span<float> target) const = 0;
};

// That of the newest one's folder, which no later save in `output` has. Empty if there is none.
std::string current_checkpoint_name(const std::filesystem::path& output);

// The newest whole checkpoint in `output`, or null. Throws InputError if it is damaged, or of a
// later format.
std::unique_ptr<SavedCheckpoint> find_checkpoint(const std::filesystem::path& output);

// One that later saves have spared. Null if it is gone, even in part.
std::unique_ptr<SavedCheckpoint> find_spared_checkpoint(const std::filesystem::path& folder);

}  // namespace shardlm
