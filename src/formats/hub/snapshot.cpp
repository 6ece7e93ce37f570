#include "formats/hub/snapshot.h"

#include <algorithm>

#include "base/error.h"
#include "formats/hub/cache.h"
#include "formats/json/json_object.h"
#include "formats/weights/weight_files.h"

namespace shardlm {

std::set<std::string> shards_named_by(const std::filesystem::path& index_path) {
  std::set<std::string> shards = list_shards(index_path);
  for (const std::string& shard : shards) {
    if (!is_inner_path(shard)) {
      throw InputError("{} names {}, which is not a file in the model's folder",
                       index_path.string(), printable(shard));
    }
  }
  return shards;
}

bool has_weights(const std::filesystem::path& snapshot) {
  const auto has = [&](const std::string& file) {
    return std::filesystem::exists(snapshot / file);
  };
  return has(weights_file) ||
         (has(index_file) && std::ranges::all_of(shards_named_by(snapshot / index_file), has));
}

}  // namespace shardlm
