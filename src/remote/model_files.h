// Each job reads the model's files again, and a reply must not be finished by other weights.
#pragma once

#include <functional>

#include "launch/recovery/rank_link.h"
#include "runtime/model.h"

namespace shardlm::remote {

// On rank 0. Throws InputError if they are not those that the first job loaded.
void check_same_files(const RankLink& link, const ModelSettings& settings,
                      const OpenedModel& model);

// For the supervisor: tells whether they are still as they are now. The model must outlive it.
std::function<bool()> watch_files(const ModelSettings& settings, const OpenedModel& model);

}  // namespace shardlm::remote
