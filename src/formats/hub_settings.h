// Where the Hugging Face hub and its cache are, and who we are to it.
#pragma once

#include <filesystem>
#include <string>

namespace shardlm {

struct HubSettings {
  std::string endpoint;
  std::filesystem::path cache;
  std::string token;
  bool offline = false;

  // Reads the variables, and the token file, that the huggingface_hub package reads.
  static HubSettings from_environment();
};

}  // namespace shardlm
