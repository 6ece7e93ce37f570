// Copies pages and states between the ranks' caches and rank 0, which has each piece whole.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"
#include "infer/cache/piece_map.h"

namespace shardlm {

struct PieceCopy {
  enum class Way : int32_t { out_of_cache, into_cache };

  Way way = Way::out_of_cache;
  PieceKind kind = PieceKind::page;
  // Its number in its pool.
  int32_t piece = 0;
};

class PieceTransfer {
 public:
  // `cuts` has each rank's. The communicator, the queue and the cache must outlive it.
  PieceTransfer(Communicator& ranks, Queue& queue, const KvCache& cache, const ModelSpec& spec,
                WeightFormat format, std::span<const Partition> cuts);

  int64_t whole_bytes(PieceKind kind) const { return map_of(ranks_.rank(), kind).whole_bytes(); }

  // Rank 0 takes the others one by one, in their order.
  void lead(PieceCopy copy, std::span<std::byte> whole);
  void follow(PieceCopy copy);

 private:
  const PieceMap& map_of(int rank, PieceKind kind) const { return maps_.at({rank, kind}); }
  void copy_stretches(const Stretches& sources, const Stretches& targets);
  std::span<std::byte> packed_for(const PieceMap& map);

  Communicator& ranks_;
  Queue& queue_;
  const KvCache& cache_;
  // Rank 0 has every rank's.
  std::map<std::pair<int, PieceKind>, PieceMap> maps_;
  std::vector<std::byte> packed_;
};

}  // namespace shardlm
