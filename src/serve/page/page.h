// The chat page's files, which are built into the program.
#pragma once

#include <optional>
#include <string_view>

namespace shardlm {

// The Content-Security-Policy to serve them with. Its last part makes a browser refuse to turn any
// string into markup.
constexpr std::string_view page_security_policy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

struct PageAsset {
  std::string_view content_type;
  std::string_view body;
};

// The file at a URL's path, such as "/" or "/chat.js". They hold no secret, and a browser asks for
// them without the API key.
std::optional<PageAsset> find_page_asset(std::string_view path);

}  // namespace shardlm
