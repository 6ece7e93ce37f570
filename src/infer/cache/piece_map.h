// Where a rank's part of a page or a state lies in that piece as one rank alone would have it. So
// a piece that one job has copied out fits any other cut of the model. Only for CPUs.
#pragma once

#include <span>
#include <vector>

#include "infer/cache/kv_cache.h"

namespace shardlm {

using Stretches = std::vector<std::span<std::byte>>;

class PieceMap {
 public:
  // `whole` is the layout for one rank.
  PieceMap(PieceKind kind, const WeightLayout& whole, const WeightLayout& own);

  int64_t whole_bytes() const { return whole_bytes_; }
  // Of the rank's part, packed end to end, as it travels.
  int64_t packed_bytes() const { return packed_bytes_; }

  // Where each stretch of the part is: in the whole piece, in the packed part, and in the rank's
  // cache as its piece number `piece`.
  Stretches in_whole(std::span<std::byte> whole) const;
  Stretches in_packed(std::span<std::byte> packed) const;
  Stretches in_cache(const KvCache& cache, int32_t piece) const;

 private:
  enum class Store { pages, index, states, history };

  struct Stretch {
    int64_t layer = 0;
    Store store = Store::pages;
    int64_t own_offset = 0;
    int64_t whole_offset = 0;
    int64_t bytes = 0;
  };

  void add_pages(int64_t layer, const LayerCache& whole, const LayerCache& own,
                 const LayerWeights& weights);
  void add_state(int64_t layer, const LayerCache& whole, const LayerWeights& weights);

  std::vector<Stretch> stretches_;
  int64_t whole_bytes_ = 0;
  int64_t packed_bytes_ = 0;
};

}  // namespace shardlm
