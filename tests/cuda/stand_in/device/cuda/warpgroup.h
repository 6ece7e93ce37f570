// Takes the place of the header of this name in src/. Here a product is done when its call returns.
#pragma once

#include <span>

#include "device/cuda/primitives.h"

#define GPU_HAS_WARPGROUPS 1

namespace shardlm::gpu {

template <int threads>
void meet_warpgroups() {
  sync_block();
}

inline void show_to_products() {}
inline void begin_products() {}
inline void end_product_group() {}

template <int pending>
void finish_product_groups() {}

template <size_t count>
void pin(std::array<Quad, count>& /*sums*/) {}

void multiply_panels(std::span<Quad> sums, const Chunk& a, const std::byte* b, bool transposed,
                     int panel_bytes);

template <bool transposed, bool adds, size_t count>
void start_product(std::array<Quad, count>& sums, const Chunk& a, const std::byte* b,
                   int panel_bytes) {
  if (!adds) sums = {};
  multiply_panels(sums, a, b, transposed, panel_bytes);
}

}  // namespace shardlm::gpu
