// Tells by their contents whether a model's files are still the same, without reading them all.
#pragma once

#include <filesystem>

#include "runtime/model.h"

namespace shardlm {

class ModelChecksum {
 public:
  // Of its weights and config.
  explicit ModelChecksum(const OpenedModel& model);

  // All but the chat template.
  void add_text(const TextFiles& text);
  void add_adapter(const std::filesystem::path& folder);
  // One that is not there adds nothing.
  void add_file(const std::filesystem::path& path);

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

}  // namespace shardlm
