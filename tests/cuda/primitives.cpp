// The GPU's instructions for warps, tensor cores and asynchronous copies, as PTX defines them.
#include "device/cuda/primitives.h"

#include "device/cuda/warpgroup.h"

namespace shardlm::gpu {
namespace {

int lane() {
  return thread_index() % warp_lanes;
}

uint32_t element_of(const Chunk& row, int index) {
  return (row[index / 2] >> (index % 2 * 16)) & 0xFFFFU;
}

float dot_of_pairs(uint32_t left, uint32_t right) {
  return (float_from_bits(left << 16) * float_from_bits(right << 16)) +
         (float_from_bits(left & 0xFFFF0000U) * float_from_bits(right & 0xFFFF0000U));
}

int32_t dot_of_bytes(uint32_t left, uint32_t right) {
  int32_t sum = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<int8_t>(left >> shift) * static_cast<int8_t>(right >> shift);
  }
  return sum;
}

// `dot` multiplies the elements of two words.
template <auto dot, class Sums>
void multiply_fragments(Sums& sums, const Chunk& a, uint32_t b_low, uint32_t b_high) {
  const test::WarpOffers& lanes = test::meet_warp({a, {b_low, b_high}});
  const int own = lane();
  for (int word = 0; word < 4; ++word) {
    const Chunk& left = lanes[(own / 4 * 4) + word].chunk;
    for (int column = 0; column < 2; ++column) {
      const auto [low, high] = lanes[(((own % 4 * 2) + column) * 4) + word].words;
      sums[column] += dot(left[0], low) + dot(left[2], high);
      sums[2 + column] += dot(left[1], low) + dot(left[3], high);
    }
  }
}

}  // namespace

float shuffle_xor(float value, int lane_mask) {
  return float_from_bits(test::meet_warp({.words = {bits_of(value)}})[lane() ^ lane_mask].words[0]);
}

uint32_t warp_max_bits(uint32_t value) {
  for (const test::Offer& offer : test::meet_warp({.words = {value}})) {
    value = std::max(value, offer.words[0]);
  }
  return value;
}

bool is_last_to_arrive(uint32_t* counter, int blocks) {
  sync_block();
  if (thread_index() == 0) *counter = (*counter + 1) % blocks;
  return test::meet_block(thread_index() == 0 && *counter == 0);
}

// Reads both ends, so that the sanitizers check their bounds and alignment.
void prefetch(const void* start, int bytes) {
  const auto* first = static_cast<const volatile uint32_t*>(start);
  invariant(reinterpret_cast<uintptr_t>(start) % 16 == 0 && bytes % 16 == 0 && bytes > 0,
            "a prefetch is in whole chunks");
  [[maybe_unused]] const uint32_t ends = first[0] ^ first[(bytes / 4) - 1];
}

// Until the copy is waited for, its target holds NaN.
void start_copy(void* target, const void* source, bool is_present) {
  const Chunk value = is_present ? *static_cast<const Chunk*>(source) : Chunk{};
  test::this_gpu_thread().copies.push_back({target, value, test::this_gpu_thread().copy_groups});
  static_cast<Chunk*>(target)->fill(0xFFFFFFFFU);
}

void finish_copies() {
  end_copy_group();
  finish_copy_groups(0);
}

void end_copy_group() {
  ++test::this_gpu_thread().copy_groups;
}

void finish_copy_groups(int pending) {
  invariant(0 <= pending && pending < most_copy_groups, "few groups of copies are under way");
  test::GpuThread& thread = test::this_gpu_thread();
  std::erase_if(thread.copies, [&](const test::PendingCopy& copy) {
    const bool is_due = copy.group < thread.copy_groups - pending;
    if (is_due) *static_cast<Chunk*>(copy.target) = copy.value;
    return is_due;
  });
}

Chunk load_matrices(const void* row) {
  const test::WarpOffers& rows = test::meet_warp({*static_cast<const Chunk*>(row)});
  const int own = lane();
  Chunk pairs{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    pairs[matrix] = rows[(8 * matrix) + (own / 4)].chunk[own % 4];
  }
  return pairs;
}

Chunk load_matrices_transposed(const void* row) {
  const test::WarpOffers& rows = test::meet_warp({*static_cast<const Chunk*>(row)});
  const int own = lane();
  Chunk pairs{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    const int first = (8 * matrix) + (own % 4 * 2);
    pairs[matrix] =
        element_of(rows[first].chunk, own / 4) | (element_of(rows[first + 1].chunk, own / 4) << 16);
  }
  return pairs;
}

void multiply_add(Quad& sums, const Chunk& a, uint32_t b_low, uint32_t b_high) {
  multiply_fragments<dot_of_pairs>(sums, a, b_low, b_high);
}

void multiply_add(Dots& sums, const Chunk& a, uint32_t b_low, uint32_t b_high) {
  multiply_fragments<dot_of_bytes>(sums, a, b_low, b_high);
}

void multiply_panels(std::span<Quad> sums, const Chunk& a, const std::byte* b, bool transposed,
                     int panel_bytes) {
  const auto* shared = static_cast<const std::byte*>(shared_memory());
  const auto right = [&](int column, int depth) {
    const int64_t place =
        (b - shared) + (transposed ? (column / 64 * panel_bytes) + (depth * 128) + (column % 64 * 2)
                                   : (column * 128) + (depth * 2));
    return float_from_bf16(
        *reinterpret_cast<const uint16_t*>(shared + (place ^ (place / 8 & 0x70))));
  };
  const test::WarpOffers& lanes = test::meet_warp({a});
  const int own = lane();
  for (int depth = 0; depth < 16; ++depth) {
    const Chunk& left = lanes[(own / 4 * 4) + (depth % 8 / 2)].chunk;
    const float upper = float_from_bf16(element_of(left, (depth / 8 * 4) + (depth % 2)));
    const float lower = float_from_bf16(element_of(left, (depth / 8 * 4) + (depth % 2) + 2));
    for (int index = 0; index < 2 * std::ssize(sums); ++index) {
      const float value = right((index / 2 * 8) + (own % 4 * 2) + (index % 2), depth);
      sums[index / 2][index % 2] += upper * value;
      sums[index / 2][2 + (index % 2)] += lower * value;
    }
  }
}

}  // namespace shardlm::gpu
