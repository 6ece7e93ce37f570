#include "infer/weight_loading.h"

#include <algorithm>

#include "comm/exchange.h"
#include "model/weights/packing.h"

namespace shardlm {

ResidentWeights load_weights(const RankPlace& place, const ModelSpec& spec,
                             const ParameterSource& source, WeightFormat format,
                             const WeightCache* cache, const OnProgress& on_progress) {
  invariant(cache == nullptr || place.device.is_host(), "cached weights go into the host's memory");
  const WeightLayout sizes = lay_out_weights(spec, format, place.partition);
  Buffer memory = cache == nullptr ? nullptr : cache->find(sizes, place.partition, on_progress);
  const bool is_cached = memory != nullptr;
  // On GPUs the inputs' last bits depend on the cut, and so would the weights.
  const bool calibrates = place.device.is_host() && has_column_scales(format);
  // Calibration takes every rank, with weights that have not had it yet.
  if (calibrates && std::ranges::count(all_gather_values(place.job, is_cached ? 1 : 0), 0) > 0) {
    memory.reset();
  }

  const bool packs = memory == nullptr;
  if (packs) memory = place.device.allocate(sizes.bytes, MemoryUse::dense);
  WeightLayout layout = lay_out_weights(spec, format, place.partition, memory.get());
  if (packs) pack_weights(place.queue, spec, source, layout, {}, on_progress);
  if (packs && calibrates) {
    repack_weights(place.queue, spec, source, layout,
                   measure_inputs(place, spec, format, memory.get(), on_progress), on_progress);
  }
  if (cache != nullptr && !is_cached)
    cache->save(sizes, place.partition, memory.get(), on_progress);
  return ResidentWeights(std::move(layout), std::move(memory));
}

}  // namespace shardlm
