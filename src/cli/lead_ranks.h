// The shape of a subcommand that generates: rank 0 does the talking, and the others run its steps.
#pragma once

#include <functional>

#include "cli/model_flags.h"
#include "infer/generator.h"

namespace shardlm {

// For rank 0. Loads the model on every rank, runs `work`, and lets the others go.
void lead_ranks(const Rank& rank, const OpenedModel& model, KvDemand demand,
                const std::optional<Tokenizer>& tokenizer,
                const std::function<void(Generator& generator, int64_t context)>& work);

// For the other ranks.
void follow_lead(const Rank& rank, const OpenedModel& model);

// "2 ranks x 1 thread, avx2, bf16"
std::string describe_job(const Rank& rank, WeightFormat format);

}  // namespace shardlm
