// Keeps each rank's packed weights in a file, so that a later start only has to read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "device/cpu/cpu_device.h"
#include "model/weight_layout.h"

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
                              const std::optional<std::filesystem::path>& adapter_folder);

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
  };

  explicit WeightCache(Settings settings) : settings_(std::move(settings)) {}

  // Fills `memory`, the host's zeroed block under `layout`, from the rank's file. Failing that it
  // calls `pack` to fill it, and saves the result. No fault of the folder or the file is an error.
  void fill(std::span<std::byte> memory, const WeightLayout& layout, const Partition& partition,
            const std::function<void()>& pack) const;

 private:
  std::filesystem::path file_for(WeightFormat format, const Partition& partition) const;

  Settings settings_;
};

}  // namespace shardlm
