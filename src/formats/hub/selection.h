// What a name stands for in the cache. It is only compared with what is there, and never made into
// a path, so no name reaches anything else.
#pragma once

#include <string>

#include "formats/hub/inventory.h"

namespace shardlm {

// It points into the inventory.
struct CacheSelection {
  const CachedRepository* repository = nullptr;
  // Null for all of the repository.
  const CachedModel* model = nullptr;
};

// Throws InputError, with what the cache has, unless the name fits exactly one thing.
CacheSelection select_cached(const Inventory& inventory, const std::string& name);

}  // namespace shardlm
