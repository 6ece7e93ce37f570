// How much memory each rank needs for inference, and how large a KV cache then fits.
#pragma once

#include <functional>
#include <vector>

#include "base/memory.h"
#include "infer/cache/cache_size.h"
#include "infer/step/step_plan.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

// Of one of each kind, in every layer that has that kind.
struct CacheCost {
  int64_t page_bytes = 0;
  int64_t window_page_bytes = 0;
  int64_t state_bytes = 0;

  int64_t bytes(CacheSize size) const {
    return (size.pages * page_bytes) + (size.window_pages * window_page_bytes) +
           (size.states * state_bytes);
  }
  CacheCost& operator+=(const CacheCost& other);
};

CacheCost cache_cost(const WeightLayout& weights);

struct RankMemory {
  int64_t weights_bytes = 0;
  // One step's activations, or what calibration takes if that is more, and an allowance for the
  // kernels' scratch.
  int64_t working_bytes = 0;
  CacheCost cache;

  int64_t total_bytes(CacheSize size) const {
    return weights_bytes + working_bytes + cache.bytes(size);
  }
  RankMemory& operator+=(const RankMemory& other);
};

RankMemory plan_rank_memory(const ModelSpec& spec, const WeightLayout& weights, StepLimits limits,
                            bool on_host);

// The largest cache in `range` that takes at most `bytes`, or else its smallest. While pages are
// short, they get as many bytes as the windows or the states.
CacheSize largest_cache(CacheCost cost, const CacheRange& range, int64_t bytes);

// What each of some ranks would need with weights in a format.
using NeedsByFormat = std::function<std::vector<RankMemory>(WeightFormat)>;

// The largest cache that fits when those ranks share `budget`. If none does, throws an InputError
// that says what would fit.
CacheSize fit_cache(const NeedsByFormat& needs_in, const MemoryBudget& budget, WeightFormat format,
                    const CacheRange& range);

}  // namespace shardlm
