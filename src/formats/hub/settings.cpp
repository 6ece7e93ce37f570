#include "formats/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_file.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// The first of these variables that is set and not empty.
std::optional<std::string> variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

bool switch_variable(std::initializer_list<const char*> names) {
  const std::string value = lower_case(variable(names).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

fs::path home_folder() {
  if (const auto home = variable({"HOME"})) return *home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& otherwise) {
  const std::optional<std::string> value = variable(names);
  if (!value) return otherwise;
  return value->starts_with("~/") ? home_folder() / value->substr(2) : fs::absolute(*value);
}

std::chrono::seconds seconds_variable(const char* name, std::chrono::seconds otherwise) {
  const std::string text = variable({name}).value_or("0");
  int64_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc{} || *end != '\0' || seconds < 0) {
    throw InputError("{} is '{}', but must be a whole number of seconds", name, text);
  }
  return seconds == 0 ? otherwise : std::chrono::seconds(seconds);
}

std::string read_token(const fs::path& file) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}).value_or("");
  // In a shared HF_HOME the file may be someone else's.
  if (token.empty() && access(file.c_str(), R_OK) == 0) token = read_text_file(file);
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path caches = path_variable({"XDG_CACHE_HOME"}, home_folder() / ".cache");
  const fs::path hf_home = path_variable({"HF_HOME"}, caches / "huggingface");

  HubSettings settings;
  settings.endpoint = variable({"HF_ENDPOINT"}).value_or(settings.endpoint);
  while (settings.endpoint.ends_with('/')) {
    settings.endpoint.pop_back();
  }
  settings.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home / "hub");
  if (!switch_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) {
    settings.token = read_token(path_variable({"HF_TOKEN_PATH"}, hf_home / "token"));
  }
  settings.offline = switch_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  settings.lookup_timeout = seconds_variable("HF_HUB_ETAG_TIMEOUT", settings.lookup_timeout);
  settings.download_timeout =
      seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", settings.download_timeout);
  return settings;
}

}  // namespace shardlm
