// The files in which ranks save their slices: safetensors, with each slice's place in its name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "train/checkpoint/checkpoint.h"

namespace shardlm {

std::string shard_name(int rank);
bool is_shard_name(std::string_view name);

// Returns the checksum of the slices' names and values.
uint64_t write_shard(const std::filesystem::path& folder, int rank, Queue& queue,
                     std::span<const StateSlice> slices);

// The same, of what the file has now.
uint64_t checksum_of_shard(const std::filesystem::path& file);

// Where every element is. It keeps no file open, so that a later save really frees the space.
class ShardIndex {
 public:
  // Throws InputError, ending in `remedy`, unless the shards are whole and cover each tensor once.
  ShardIndex(std::filesystem::path folder, int ranks, std::string_view remedy);

  // As in SavedCheckpoint.
  void read(const std::string& name, int64_t total_elements, int64_t first_element,
            std::span<float> target) const;

 private:
  struct Piece {
    Range elements;
    int rank = 0;
    int64_t offset_bytes = 0;
  };

  struct Pieces {
    int64_t total_elements = 0;
    // In the order of their elements.
    std::vector<Piece> pieces;
  };

  void add_shard(int rank, std::string_view remedy);

  std::filesystem::path folder_;
  std::map<std::string, Pieces> tensors_;
};

}  // namespace shardlm
