// Removes a model from the Hugging Face cache, and leaves the rest as the Python tools expect it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shardlm {

struct CacheRemoval {
  std::vector<std::string> names;
  int64_t freed_bytes = 0;
  // Of its files that stay, as something else has them too.
  int64_t shared_bytes = 0;
  // It had links to files outside the cache, which stay.
  bool had_outside_links = false;
};

// `name` is a repository's id, or one of the models that take_inventory() finds. If this is cut
// short, what is left does not load, and is listed as partial. Throws InputError: before any
// change if the name is unknown, the model is in use or downloading, or the cache is read-only.
CacheRemoval remove_from_cache(const std::filesystem::path& cache, const std::string& name);

}  // namespace shardlm
