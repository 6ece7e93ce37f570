// Steps without a scheduler, for one sequence that has the whole cache to itself.
#pragma once

#include <span>

#include "infer/cache/cache_size.h"
#include "infer/step/step_plan.h"

namespace shardlm {

// Reads `tokens` from `position` on, and wants the logits of each. Earlier steps of this kind must
// have read all that comes before.
StepPlan lone_plan(std::span<const int32_t> tokens, int64_t position, CacheShape shape,
                   CacheSize size);

}  // namespace shardlm
