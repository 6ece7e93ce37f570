// Brings some files of one commit into the cache, if there is room, each whole and checked.
#pragma once

#include <span>
#include <string>

#include "formats/hub/cache.h"
#include "formats/hub/client.h"
#include "formats/hub/hub.h"

namespace shardlm {

void fetch_files(const ModelRequest& request, const HubCache& cache, HubClient& hub,
                 const std::string& commit, std::span<const RemoteFile> files);

}  // namespace shardlm
