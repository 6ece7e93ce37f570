// The 8-bit KV cache. Keys and queries are mixed by a Hadamard matrix, as a few channels of a key
// are often far larger than the rest. Queries and probabilities are rounded to 16 bits, so that
// both of attention's products are exact integers.
#if defined(SHARDLM_CPU_ATTENTION_BYTE_CACHE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_BYTE_CACHE_INL_H
#undef SHARDLM_CPU_ATTENTION_BYTE_CACHE_INL_H
#else
#define SHARDLM_CPU_ATTENTION_BYTE_CACHE_INL_H
#endif

#include <algorithm>
#include <bit>

#include "device/cpu/attention/partials-inl.h"
#include "device/cpu/formats/hadamard-inl.h"
#include "device/cpu/matmul/product-inl.h"
#include "device/quantization.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr int byte_zero = 128;

// Copies a head, with zeros up to its padded width, and mixes it if `mixes` is set.
inline void load_head(const float* head, const KvShape& shape, bool mixes, float* target) {
  const int64_t width = shape.padded_head_dim();
  for (int64_t index = 0; index < width; index += lanes) {
    Vector vectors[1]{load(head + index, std::max<int64_t>(0, shape.head_dim - index))};
    if (mixes) mix_lanes(vectors);
    store(vectors[0], target + index);
  }
  for (int64_t distance = lanes; mixes && distance < mixing_order(width); distance *= 2) {
    for (int64_t index = 0; index < width; index += lanes) {
      if ((index & distance) != 0) continue;
      const Vector left = load(target + index);
      const Vector right = load(target + index + distance);
      store(hn::Add(left, right), target + index);
      store(hn::Sub(left, right), target + index + distance);
    }
  }
}

struct Rounding {
  float scale = 0;
  // Where a dot product with stored codes starts, to cancel their offset.
  int32_t start = 0;
};

// Rounds whole vectors to levels of at most `highest`. Sizes are compared as bits, so that NaN
// wins.
HWY_INLINE Rounding round_to_levels(const float* values, int64_t count, float highest,
                                    int16_t* levels) {
  Integers largest = hn::Zero(integers);
  for (int64_t index = 0; index < count; index += lanes) {
    largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(load(values + index))));
  }
  const float scale = std::bit_cast<float>(hn::ReduceMax(integers, largest)) / highest;
  const Vector inverse = splat(inverse_of(scale));
  const hn::Rebind<int16_t, Floats> narrow;
  Integers sum = hn::Zero(integers);
  for (int64_t index = 0; index < count; index += lanes) {
    const Integers rounded = hn::NearestInt(hn::Mul(load(values + index), inverse));
    hn::StoreU(hn::DemoteTo(narrow, rounded), narrow, levels + index);
    sum = hn::Add(sum, rounded);
  }
  return {scale, hn::ReduceSum(integers, hn::Mul(sum, hn::Set(integers, -byte_zero)))};
}

// As Product<uint8_t> wants each four columns.
constexpr int64_t byte_place(int64_t column) {
  return (column & ~3) | ((column & 1) << 1) | ((column & 2) >> 1);
}

inline void store_as_bytes(const KvPages& cache, int64_t slot, int64_t head, const float* key,
                           const float* value) {
  const int64_t width = cache.shape.padded_head_dim();
  const int64_t position = slot % page_tokens;
  const PageHead<uint8_t> page(cache, slot / page_tokens, head);
  HWY_ALIGN float padded[max_head_dim];
  int16_t keys[max_head_dim];
  int16_t values[max_head_dim];
  load_head(key, cache.shape, /*mixes=*/true, padded);
  page.scales()[position] = round_to_levels(padded, width, 127, keys).scale;
  load_head(value, cache.shape, /*mixes=*/false, padded);
  page.scales()[page_tokens + position] = round_to_levels(padded, width, 127, values).scale;

  uint8_t* key_lane = page.keys + strip_offset<uint8_t>(position, 0, width);
  uint8_t* value_line = page.values + strip_offset<uint8_t>(0, byte_place(position), page_tokens);
  for (int64_t first = 0; first < width; first += strip_rows) {
#pragma GCC unroll 16
    for (int64_t index = 0; index < strip_rows; ++index) {
      key_lane[(first * strip_rows) + strip_offset<uint8_t>(0, byte_place(index), 0)] =
          static_cast<uint8_t>(keys[first + index] + byte_zero);
      value_line[(first * page_tokens) + (index * lane_bytes)] =
          static_cast<uint8_t>(values[first + index] + byte_zero);
    }
  }
}

// As PageProducts, for this cache.
class BytePageProducts {
 public:
  using Element = uint8_t;

  BytePageProducts(const KvShape& shape, int64_t queries)
      : shape_(shape), count_(queries), width_(shape.padded_head_dim()) {}

  void set_query(int64_t query, const float* head) {
    HWY_ALIGN float mixed[max_head_dim];
    load_head(head, shape_, /*mixes=*/true, mixed);
    roundings_[query] = round_to_levels(mixed, width_, highest_level, queries_ + (query * width_));
    roundings_[query].scale /= static_cast<float>(mixing_order(width_));
  }

  void score(const PageHead<uint8_t>& head, int64_t keys, float* scores, Lookahead& ahead) const {
    multiply(Product<uint8_t>{queries_, width_, head.keys, width_, width_, scores, page_tokens,
                              false, &ahead},
             count_, divide_up(keys, strip_rows));
    const float* scales = head.scales();
    for (int64_t query = 0; query < count_; ++query, scores += page_tokens) {
      const Rounding rounding = roundings_[query];
      for (int64_t key = 0; key < keys; key += lanes) {
        store(hn::Mul(dots_at(scores + key, rounding),
                      hn::Mul(load(scales + key), splat(rounding.scale))),
              scores + key);
      }
    }
  }

  float* weights(int64_t query) { return weights_[query]; }

  void add_values(const PageHead<uint8_t>& head, int64_t keys, const Partials& partials,
                  bool accumulate, Lookahead& ahead) {
    HWY_ALIGN int16_t levels[max_block_queries][page_tokens];
    Rounding roundings[max_block_queries];
    const float* scales = head.scales() + page_tokens;
    for (int64_t query = 0; query < count_; ++query) {
      float* own = weights_[query];
#pragma GCC unroll 16
      for (int64_t key = 0; key < page_tokens; key += lanes) {
        store(hn::Mul(load(own + key), load(scales + key)), own + key);
      }
      roundings[query] = round_to_levels(own, page_tokens, highest_level, levels[query]);
    }
    HWY_ALIGN float dots[max_block_queries * max_head_dim];
    multiply(Product<uint8_t>{levels[0], page_tokens, head.values, page_tokens, round_up(keys, 16),
                              dots, width_, false, &ahead},
             count_, width_ / strip_rows);
    for (int64_t query = 0, width = width_; query < count_; ++query) {
      const Rounding rounding = roundings[query];
      float* sums = partials.values(query);
      for (int64_t index = 0; index < width; index += lanes) {
        store(hn::MulAdd(dots_at(dots + (query * width) + index, rounding), splat(rounding.scale),
                         accumulate ? load(sums + index) : splat(0)),
              sums + index);
      }
    }
  }

 private:
  static constexpr float highest_level = 32767;
  static_assert(int64_t{32767} * byte_zero * max_head_dim <= INT32_MAX, "a score fits its sum");

  static HWY_INLINE Vector dots_at(const float* sums, Rounding rounding) {
    return hn::ConvertTo(
        floats, hn::Add(hn::BitCast(integers, load(sums)), hn::Set(integers, rounding.start)));
  }

  HWY_ALIGN int16_t queries_[max_block_queries * max_head_dim];
  HWY_ALIGN float weights_[max_block_queries][page_tokens];
  Rounding roundings_[max_block_queries];
  KvShape shape_;
  int64_t count_;
  int64_t width_;
};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
