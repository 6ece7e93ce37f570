// HEAD and GET through libcurl, with the environment's proxies and certificates.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

struct HttpRequest {
  std::string url;
  // A redirect to another host, port or scheme is followed without it.
  std::string bearer_token;
  std::chrono::seconds silence_timeout{};
  // A redirect that has this header is the answer, and is not followed.
  std::string final_header;

  // Without it the request is a HEAD. It gets the resource from `first_byte` on, whether or not the
  // server can skip, and never an error page. It may throw.
  std::function<void(std::string_view)> on_body;
  int64_t first_byte = 0;
};

struct HttpResponse {
  enum class Failure { none, interrupted, lasting };

  int status = 0;
  // Of the last response, by their names in lower case.
  std::map<std::string, std::string> headers;
  // Why there is no whole response.
  Failure failure = Failure::none;
  std::string failure_cause;

  // Empty if it is absent.
  std::string header(const std::string& name) const;
  // The wait that Retry-After asks for, as a number of seconds or as a date.
  std::optional<std::chrono::seconds> retry_after() const;
};

// Keeps its connections open from one request to the next.
class HttpClient {
 public:
  HttpClient();

  HttpResponse send(const HttpRequest& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// For use in a URL's path. Slashes are encoded too.
std::string percent_encoded(std::string_view text);

}  // namespace shardlm
