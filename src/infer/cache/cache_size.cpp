#include "infer/cache/cache_size.h"

#include "model/spec.h"

namespace shardlm {

CacheShape cache_shape_of(const ModelSpec& spec) {
  int64_t widest = 0;
  bool is_recurrent = false;
  int64_t earlier_ids = 0;
  for (const LayerTraits& traits : spec.layer_traits()) {
    widest = std::max(widest, traits.window);
    is_recurrent = is_recurrent || traits.is_recurrent;
    earlier_ids = std::max(earlier_ids, traits.earlier_ids);
  }
  return {widest > 0 ? std::optional(Window{widest}) : std::nullopt, is_recurrent, earlier_ids};
}

KvDemand demand_of_batch(int64_t sequences, int64_t tokens) {
  const int64_t pages = sequences * divide_up(tokens, page_tokens);
  return {.least_tokens = pages * page_tokens,
          .most_pages = pages,
          .least_sequences = sequences,
          .most_sequences = sequences};
}

CacheRange cache_range(CacheShape shape, const KvDemand& demand, StepLimits limits) {
  if (demand.exactly) return {*demand.exactly, *demand.exactly, *demand.exactly};
  const auto size_for = [&](int64_t pages, int64_t sequences, int64_t step_pages) {
    return CacheSize{pages, shape.window ? (sequences * shape.window->pages()) + step_pages : 0,
                     shape.is_recurrent ? sequences : 0};
  };
  const int64_t least_pages = divide_up(demand.least_tokens, page_tokens);
  const int64_t most_pages = std::max(least_pages, std::min(demand.most_pages, max_kv_pages));
  const int64_t most_sequences = std::max(
      demand.least_sequences, std::min({demand.most_sequences, limits.sequences, most_pages}));
  // A prompt's chunk is stored before its window moves on.
  const int64_t step_pages = divide_up(limits.tokens, page_tokens);
  CacheSize idle = size_for(demand.idle_pages, demand.saved_prefixes, 0);
  idle.window_pages = std::min(idle.window_pages, idle.pages);
  return {.least = size_for(least_pages, demand.least_sequences, step_pages),
          .most = size_for(most_pages, most_sequences + demand.saved_prefixes, step_pages),
          .idle = idle};
}

}  // namespace shardlm
