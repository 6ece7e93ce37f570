// HTTP requests and responses, as the rest of the server sees them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlm::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  // HEAD arrives as GET.
  std::string method;
  // Without the query.
  std::string path;
  // Their names are in lower case.
  Headers headers;
  std::string body;
  // A large body counts against the server's limit for as long as this is kept.
  std::shared_ptr<void> body_claim;

  // Empty if there is none.
  std::string_view header(std::string_view name) const {
    const auto found = std::ranges::find(headers, name, &Headers::value_type::first);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

struct Response {
  int status = 200;
  std::string content_type;
  std::string body;
  Headers headers;
};

// What a handler has done for a request so far.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

// nginx's word for a client that went away before its answer was whole.
constexpr int hung_up_status = 499;

// How a request ended.
struct Outcome {
  // As in Request, or empty if the request could not be read that far.
  std::string method;
  std::string path;
  // For a stream whose last event is an error, that error's.
  int status = hung_up_status;
  // Once the work for it has begun.
  std::optional<Usage> usage;
  double seconds = 0;
};

}  // namespace shardlm::http
