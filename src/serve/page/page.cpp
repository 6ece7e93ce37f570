#include "serve/page/page.h"

#include <algorithm>
#include <array>

namespace shardlm {
namespace {

struct File {
  std::string_view path;
  PageAsset asset;
};

constexpr std::array files{
#include "page_files.inc"
};

}  // namespace

std::optional<PageAsset> find_page_asset(std::string_view path) {
  if (path == "/") path = "/index.html";
  const auto* const found = std::ranges::find(files, path, &File::path);
  return found == files.end() ? std::nullopt : std::optional(found->asset);
}

}  // namespace shardlm
