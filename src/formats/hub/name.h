// The names that the hub uses. They become paths in the cache, so all are checked first.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

struct HubName {
  // "owner/name", or "name" for the oldest models.
  std::string id;
  // A branch, a tag or a commit.
  std::string revision = "main";

  // Reads "ID" or "ID@REVISION".
  static std::optional<HubName> parse(std::string_view text);
};

// Whether `name` stays below the folder that it is appended to.
bool is_inner_path(std::string_view name);

bool is_commit_hash(std::string_view text);
bool is_sha256(std::string_view text);

}  // namespace shardlm
