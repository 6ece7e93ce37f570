// The device memory in which a rank's layers remember the sequences. It is laid out once.
#pragma once

#include <map>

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
  IndexPages index;
  // Of its n-gram embeddings, with the numbers of those slots.
  HistorySlots history;
};

struct KvCache {
  std::map<int64_t, LayerCache> layers;
  int64_t bytes = 0;
};

// As with lay_out_weights, null `memory` gives shapes and sizes alone.
KvCache lay_out_kv_cache(const WeightLayout& weights, CacheSize size, std::byte* memory = nullptr);

}  // namespace shardlm
