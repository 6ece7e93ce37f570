// The device memory in which a rank's layers remember the sequences. It is laid out once.
#pragma once

#include <vector>

#include "device/kernels.h"
#include "infer/cache/cache_size.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

// A layer has pages or slots, and the other is empty.
struct LayerCache {
  KvPages pages;
  // Its pages are the window pages.
  bool is_local = false;
  StateSlots states;
};

struct KvCache {
  int64_t first_layer = 0;
  std::vector<LayerCache> layers;
  int64_t bytes = 0;

  const LayerCache& of(int64_t layer) const { return layers.at(layer - first_layer); }
};

// As with lay_out_weights, null `memory` gives shapes and sizes alone.
KvCache lay_out_kv_cache(const WeightLayout& weights, CacheSize size, std::byte* memory = nullptr);

}  // namespace shardlm
