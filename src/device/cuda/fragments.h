// The small values that a GPU thread keeps in registers.
#pragma once

#include <array>
#include <cstdint>

namespace shardlm::gpu {

constexpr int warp_lanes = 32;
// Of asynchronous copies, that a thread has under way.
constexpr int most_copy_groups = 6;

struct BlockIndex {
  int x = 0;
  int y = 0;
  int z = 0;
};

// Aligned so that one instruction loads or stores it.
template <class Element, int size>
struct alignas(sizeof(Element) * size) Vector : std::array<Element, size> {};

using Quad = Vector<float, 4>;
using Dots = Vector<int32_t, 4>;
// Sixteen bytes of anything.
using Chunk = Vector<uint32_t, 4>;

struct Bf16 {
  uint16_t bits;
};

}  // namespace shardlm::gpu
