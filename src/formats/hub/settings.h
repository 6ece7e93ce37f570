// Where the Hugging Face hub and its cache are, and who we are to it.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace shardlm {

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  // How long the hub may stay silent when asked about a file, and while sending one.
  std::chrono::seconds lookup_timeout{10};
  std::chrono::seconds download_timeout{10};

  // Reads the variables, and the token file, that the huggingface_hub package reads.
  static HubSettings from_environment();
};

}  // namespace shardlm
