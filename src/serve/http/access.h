// Who may call the server: the API key, and the rules that keep other sites' pages out.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "serve/http/message.h"

namespace shardlm::http {

class Access {
 public:
  struct Settings {
    std::string api_key;
    std::vector<std::string> allowed_origins;
    // Where the server listens.
    std::string host;
    int port = 0;
    bool loopback = true;
  };

  // Throws InputError for an origin that is not one.
  explicit Access(Settings settings);

  // Why the request may be from a page that must not call this server, if it may.
  std::optional<std::string> objection(const Request& head) const;

  // Whether it has the key, if there is one. The time taken tells nothing of the key.
  bool is_authorized(const Request& head) const;

  // Those of CORS, if the request is from an origin that was allowed by name.
  Headers cross_origin_headers(const Request& head) const;

 private:
  bool is_listed(std::string_view origin) const;
  bool is_safe_host(std::string_view authority) const;
  bool is_own_page(const Request& head) const;

  Settings settings_;
};

}  // namespace shardlm::http
