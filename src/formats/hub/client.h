// Asks the hub for one model's files, retries what is worth retrying, and explains refusals.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/hub/http.h"
#include "formats/hub/settings.h"

namespace shardlm {

struct RemoteFile {
  std::string name;
  std::string commit;
  // Names the content. For a large file it is the SHA-256.
  std::string etag;
  int64_t bytes = 0;
};

struct Lookup {
  // Nothing after a 404.
  std::optional<RemoteFile> file;
  // The hub itself said that there is no such file. A bare 404 may be a mirror's way to say so, or
  // a proxy's passing fault.
  bool is_surely_absent = false;
};

struct Listing {
  std::string commit;
  // As the hub spells them: they may lead anywhere.
  std::vector<std::string> files;
};

enum class Retries { none, usual };

// Every failure is an InputError.
class HubClient {
 public:
  // `on_notice` hears of each wait that the hub asks for.
  HubClient(HubSettings settings, std::string id, std::function<void(std::string_view)> on_notice);

  Lookup look_up(const std::string& revision, const std::string& file,
                 Retries retries = Retries::usual);

  Listing list_files(const std::string& revision, Retries retries = Retries::usual);

  // Passes on each of the file's bytes from `first_byte` on, once and in order.
  void download(const RemoteFile& file, int64_t first_byte,
                const std::function<void(std::string_view)>& on_bytes);

 private:
  // Of one request, so far.
  struct RetryCounts {
    int failures = 0;
    int asked_waits = 0;
  };

  HttpResponse ask(const HttpRequest& request, Retries retries,
                   const std::function<void()>& restart);
  // Returns false, at once, if the request is not to be sent again.
  bool wait_to_retry(const HttpResponse& response, int attempts, RetryCounts& counts) const;
  HttpRequest request_for(const std::string& revision, const std::string& file) const;
  std::string explain(const HttpResponse& response, const std::string& revision) const;

  HubSettings settings_;
  std::string id_;
  std::function<void(std::string_view)> on_notice_;
  HttpClient http_;
};

}  // namespace shardlm
