// Keeps each rank's packed weights in a file, so that a later start only has to read them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "base/progress.h"
#include "device/cpu/cpu_device.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

// What weights are made from.
struct WeightOrigin {
  // Where: a file of the cache is replaced by a later one from the same place.
  uint64_t place = 0;
  // Changes with the config, and whenever a file of weights is written to.
  uint64_t contents = 0;
};

// Call it before the files are opened: a change in between then costs only a second packing.
WeightOrigin identify_weights(const std::filesystem::path& model_folder, bool are_random,
                              std::span<const std::filesystem::path> adapter_folders = {});

// Of all its bytes, since two builds of one version may pack or round differently.
uint64_t identify_program();

class WeightCache {
 public:
  struct Settings {
    std::filesystem::path folder;
    // The start of the files' names, for people.
    std::string label;
    WeightOrigin origin;
    // The device's description, since packing differs by instruction set.
    std::string device;
    // The threads that read.
    CpuSettings cpu;
    // Hears of a file that is made anew, or cannot be.
    std::function<void(std::string_view)> on_notice;
    bool is_read_only = false;
  };

  explicit WeightCache(Settings settings) : settings_(std::move(settings)) {}

  // The host's block of memory for `layout`, not to be written to: the rank's file, mapped. Null if
  // there is none that fits. No fault of the folder or the file is an error, here or in save().
  Buffer find(const WeightLayout& layout, const Partition& partition,
              const OnProgress& on_progress = {}) const;
  void save(const WeightLayout& layout, const Partition& partition, std::byte* packed,
            const OnProgress& on_progress = {}) const;

 private:
  std::filesystem::path file_for(WeightFormat format, const Partition& partition) const;

  Settings settings_;
};

}  // namespace shardlm
