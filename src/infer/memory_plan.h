// How much memory each rank needs for inference, and how large a KV cache then fits.
#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "base/memory.h"
#include "infer/step_plan.h"
#include "model/weight_layout.h"

namespace shardlm {

struct RankMemory {
  int64_t weights_bytes = 0;
  // One step's activations, and an allowance for the kernels' scratch.
  int64_t working_bytes = 0;
  // One page in every layer.
  int64_t kv_page_bytes = 0;

  int64_t total_bytes(int64_t kv_pages) const {
    return weights_bytes + working_bytes + (kv_pages * kv_page_bytes);
  }
};

RankMemory plan_rank_memory(const ModelSpec& spec, const WeightLayout& weights, StepLimits limits,
                            bool on_host);

// Slots in the cache are numbered in 32 bits.
constexpr int64_t max_kv_pages = std::numeric_limits<int32_t>::max() / page_tokens;

struct KvDemand {
  // The longest sequence that must be possible.
  int64_t least_tokens = 1;
  // More would go unused.
  int64_t most_pages = 1;
  // How many pages may take up memory only in case their tokens come again.
  int64_t idle_pages = std::numeric_limits<int64_t>::max();
};

// What each of some ranks would need with weights in a format.
using NeedsByFormat = std::function<std::vector<RankMemory>(WeightFormat)>;

// The most pages that fit when those ranks share `budget`. If that is too few, throws an InputError
// that says what would fit.
int64_t fit_kv_pages(const NeedsByFormat& needs_in, const MemoryBudget& budget, WeightFormat format,
                     KvDemand demand);

}  // namespace shardlm
