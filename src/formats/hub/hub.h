// Turns the name of a model into a local folder, downloading into the Hugging Face cache if need
// be. The cache is shared with the Python tools, locks included.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "formats/hub/settings.h"

namespace shardlm {

enum class ModelFiles {
  // config.json alone, or the header of a GGUF file.
  config,
  // Also the generation config, the tokenizer, the chat template and the safetensors weights. A
  // download brings the files that say how a model embeds, too.
  all,
  // The hub is asked about those even if the rest is cached.
  all_and_pooling,
};

struct DownloadProgress {
  std::string_view file;
  int64_t received_bytes = 0;
  int64_t total_bytes = 0;
  // Another process is downloading this file, and we wait for it.
  bool is_waiting = false;
};

struct ModelRequest {
  // A folder, a GGUF file, or a HubName.
  std::string model;
  ModelFiles files = ModelFiles::all;
  // Before anything else is downloaded, this gets a folder that holds config.json. It may throw.
  std::function<void(const std::filesystem::path&)> vet_config;
  // It may throw, to stop the download. What has arrived is kept for the next try.
  std::function<void(const DownloadProgress&)> on_progress;
  // Hears of a wait for the hub, and of going on without it.
  std::function<void(std::string_view)> on_notice;
};

// A folder or a file is returned as it is. For a cached model, the hub is asked only about small
// files that it may lack, and need not answer. Any number of processes may ask for one model at
// once. Throws InputError.
std::filesystem::path find_model(const ModelRequest& request, const HubSettings& settings);

}  // namespace shardlm
