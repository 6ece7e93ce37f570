// Asks the hub for one model's files, retries what is worth retrying, and explains refusals.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "formats/http.h"
#include "formats/hub_settings.h"

namespace shardlm {

struct RemoteFile {
  std::string name;
  std::string commit;
  // Names the content. For a large file it is the SHA-256.
  std::string etag;
  int64_t bytes = 0;
};

// Every failure is an InputError.
class HubClient {
 public:
  HubClient(HubSettings settings, std::string id);

  // Nothing if the revision has no such file.
  std::optional<RemoteFile> look_up(const std::string& revision, const std::string& file);

  // Passes on each of the file's bytes from `first_byte` on, once and in order.
  void download(const RemoteFile& file, int64_t first_byte,
                const std::function<void(std::string_view)>& on_bytes);

 private:
  HttpRequest request_for(const std::string& revision, const std::string& file) const;
  std::string explain(const HttpResponse& response, const std::string& revision) const;

  HubSettings settings_;
  std::string id_;
  HttpClient http_;
};

}  // namespace shardlm
