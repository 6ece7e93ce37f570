#include "serve/http/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <algorithm>
#include <array>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_object.h"

namespace shardlm::http {
namespace {

// No one can register a name under these.
constexpr std::array<std::string_view, 5> private_suffixes{".localhost", ".local", ".internal",
                                                           ".lan", ".home.arpa"};

std::array<unsigned char, SHA256_DIGEST_LENGTH> digest_of(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

// Digests have one length, so not even that of the key shows.
bool is_same_key(std::string_view sent, std::string_view key) {
  const auto given = digest_of(trim(sent));
  const auto wanted = digest_of(key);
  return CRYPTO_memcmp(given.data(), wanted.data(), given.size()) == 0;
}

// As a browser would send it.
std::string normal_origin(const std::string& given) {
  if (given == "*") return given;
  std::string origin = lower_case(given);
  if (origin.ends_with('/')) origin.pop_back();
  const size_t scheme_end = origin.find("://");
  if (scheme_end == std::string::npos || scheme_end == 0 ||
      origin.find_first_of("/*, ", scheme_end + 3) != std::string::npos) {
    throw InputError(
        "--allow-origin {}: is not an origin; give one such as http://localhost:3000, with no "
        "path, or * for all",
        given);
  }
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443"))) {
    origin.erase(origin.rfind(':'));
  }
  return origin;
}

}  // namespace

Access::Access(Settings settings) : settings_(std::move(settings)) {
  for (std::string& origin : settings_.allowed_origins)
    origin = normal_origin(origin);
  settings_.host = lower_case(settings_.host);
}

bool Access::is_listed(std::string_view origin) const {
  return std::ranges::any_of(settings_.allowed_origins, [&](const std::string& allowed) {
    return allowed == "*" || allowed == origin;
  });
}

// A site can point its own name at this machine, which makes its page seem to be ours (DNS
// rebinding). It cannot do that with an address or a private name, and it does not have the key.
bool Access::is_safe_host(std::string_view authority) const {
  if (!settings_.api_key.empty() || authority.starts_with('[')) return true;
  const std::string name = lower_case(authority.substr(0, authority.find(':')));
  return name == settings_.host || name.find('.') == std::string::npos ||
         name.find_first_not_of("0123456789.") == std::string::npos ||
         std::ranges::any_of(private_suffixes, [&](auto end) { return name.ends_with(end); });
}

bool Access::is_own_page(const Request& head) const {
  const std::string host = lower_case(head.header("host"));
  const std::string_view origin = head.header("origin");
  // This server has no TLS, so such a page came through a proxy, which may have changed the host.
  if (origin.starts_with("https://")) {
    return origin == "https://" + host || head.header("sec-fetch-site") == "same-origin";
  }
  return origin == "http://" + host && is_safe_host(host);
}

std::optional<std::string> Access::objection(const Request& head) const {
  const std::string_view origin = head.header("origin");
  if (!origin.empty()) {
    if (is_listed(origin) || is_own_page(head)) return std::nullopt;
    return fmt::format("pages from {0} may not call this server; start it with --allow-origin {0}",
                       printable(origin));
  }

  // A page's GET names no origin. A rebound name comes with our own port, and a proxy's does not.
  const std::string host = lower_case(head.header("host"));
  const bool has_our_port = host.ends_with(fmt::format(":{}", settings_.port));
  if (!settings_.loopback || !has_our_port || is_safe_host(host) || is_listed("http://" + host)) {
    return std::nullopt;
  }
  return fmt::format(
      "this server does not answer to the name {0}; start it with --api-key, or with "
      "--allow-origin http://{0}",
      printable(host));
}

bool Access::is_authorized(const Request& head) const {
  if (settings_.api_key.empty()) return true;
  constexpr std::string_view scheme = "bearer ";
  const std::string_view credentials = head.header("authorization");
  const bool is_bearer = lower_case(credentials.substr(0, scheme.size())) == scheme;
  // Anthropic's clients may send both, from two settings.
  return (is_bearer && is_same_key(credentials.substr(scheme.size()), settings_.api_key)) ||
         is_same_key(head.header("x-api-key"), settings_.api_key);
}

Headers Access::cross_origin_headers(const Request& head) const {
  const std::string_view origin = head.header("origin");
  if (origin.empty() || !is_listed(origin)) return {};
  Headers headers{{"Access-Control-Allow-Origin", std::string(origin)}, {"Vary", "Origin"}};
  if (head.method == "OPTIONS") {
    headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
    headers.emplace_back("Access-Control-Allow-Headers",
                         head.header("access-control-request-headers"));
    headers.emplace_back("Access-Control-Max-Age", "600");
  }
  return headers;
}

}  // namespace shardlm::http
