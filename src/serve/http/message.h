// HTTP requests and responses, as the rest of the server sees them.
#pragma once

#include <algorithm>
#include <memory>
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

}  // namespace shardlm::http
