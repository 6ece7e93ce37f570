// Rank 0's side of a RemoteRunner: it runs the requests that the supervisor sends, and reports each
// step. It keeps nothing that the next job would miss.
#pragma once

#include <span>
#include <string>

#include "launch/recovery/rank_link.h"
#include "runtime/model.h"
#include "serve/runner.h"
#include "serve/server.h"

namespace shardlm::remote {

// Throws InputError if the model's files are not those that the first job loaded. It must have been
// opened with `identifies_weights`.
void check_same_weights(const RankLink& link, const OpenedModel& model);

// Returns when it is told to finish, with no request open. The models are in the order of their
// AdapterIds, or none if there is no tokenizer.
void relay_requests(RankLink& link, const Rank& rank, Runner& runner,
                    std::span<const ServedModel> models, const std::string& job_description);

}  // namespace shardlm::remote
