// Rank 0's side of a RemoteRunner: it runs the requests that the supervisor sends, and reports each
// step. It keeps nothing that the next job would miss.
#pragma once

#include <span>
#include <string>

#include "launch/recovery/rank_link.h"
#include "runtime/rank.h"
#include "serve/runner.h"
#include "serve/server.h"

namespace shardlm::remote {

// Returns when it is told to finish, with no request open. The models are in the order of their
// AdapterIds, or none if there is no tokenizer.
void relay_requests(RankLink& link, const Rank& rank, Runner& runner,
                    std::span<const ServedModel> models, const std::string& job_description);

}  // namespace shardlm::remote
