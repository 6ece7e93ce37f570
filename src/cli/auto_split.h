// --split auto on a job's ranks. Every call is collective, and rank 0 prints what was chosen.
#pragma once

#include <functional>
#include <vector>

#include "cli/auto_shares.h"
#include "cli/command.h"
#include "infer/tp_decoder.h"

namespace shardlm {

// What the ranks are timed in. They run one instruction set, so the format matters little.
constexpr WeightFormat timed_format = WeightFormat::bf16;

std::vector<double> time_for_shares(Communicator& communicator, Device& device, int threads);

// The memory that this rank would need if the job had these shares.
using BytesFor = std::function<int64_t(const std::vector<double>& shares)>;

// The rank's shares, changed to make room for the first of `needs` that there can be room for. If
// there is none, it is for the caller's own check of the memory to refuse.
std::vector<double> shares_within_memory(const Rank& rank, const std::vector<BytesFor>& needs);

// The same for a decoder's weights, and a KV cache of a useful size.
std::vector<double> shares_within_memory(const Rank& rank, const ModelSpec& spec,
                                         const DecoderSettings& settings);

}  // namespace shardlm
