// Finds the GGUF file that a tag names, as in owner/repo:Q4_K_M, and downloads it or its header.
#pragma once

#include <filesystem>

#include "formats/hub/cache.h"
#include "formats/hub/client.h"
#include "formats/hub/hub.h"

namespace shardlm {

// Returns the file, or the first of its parts. A cached one needs no network. Throws InputError.
std::filesystem::path find_hub_gguf(const ModelRequest& request, const HubSettings& settings,
                                    const HubName& name);

// Throws InputError, with the tags to choose from, if the repository has GGUF files.
void refuse_untagged_gguf(HubClient& hub, const HubName& name);

}  // namespace shardlm
