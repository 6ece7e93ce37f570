#include "infer/cache/piece_transfer.h"

#include <algorithm>

namespace shardlm {

PieceTransfer::PieceTransfer(Communicator& ranks, Queue& queue, const KvCache& cache,
                             const ModelSpec& spec, WeightFormat format,
                             std::span<const Partition> cuts)
    : ranks_(ranks), queue_(queue), cache_(cache) {
  const WeightLayout whole = lay_out_weights(spec, format, {});
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (ranks.rank() != 0 && rank != ranks.rank()) continue;
    const WeightLayout own = lay_out_weights(spec, format, cuts[rank]);
    for (const PieceKind kind : {PieceKind::page, PieceKind::window_page, PieceKind::state}) {
      maps_.try_emplace({rank, kind}, kind, whole, own);
    }
  }
}

void PieceTransfer::lead(PieceCopy copy, std::span<std::byte> whole) {
  const bool fills_cache = copy.way == PieceCopy::Way::into_cache;
  for (int rank = 1; rank < ranks_.size(); ++rank) {
    const PieceMap& map = map_of(rank, copy.kind);
    const std::span packed = packed_for(map);
    if (packed.empty()) continue;
    if (fills_cache) {
      copy_stretches(map.in_whole(whole), map.in_packed(packed));
      ranks_.send(packed, rank);
    } else {
      ranks_.receive(packed, rank);
      copy_stretches(map.in_packed(packed), map.in_whole(whole));
    }
  }
  const PieceMap& map = map_of(0, copy.kind);
  const Stretches cached = map.in_cache(cache_, copy.piece);
  const Stretches outside = map.in_whole(whole);
  copy_stretches(fills_cache ? outside : cached, fills_cache ? cached : outside);
}

void PieceTransfer::follow(PieceCopy copy) {
  const PieceMap& map = map_of(ranks_.rank(), copy.kind);
  const std::span packed = packed_for(map);
  if (packed.empty()) return;
  if (copy.way == PieceCopy::Way::into_cache) {
    ranks_.receive(packed, 0);
    copy_stretches(map.in_packed(packed), map.in_cache(cache_, copy.piece));
  } else {
    copy_stretches(map.in_cache(cache_, copy.piece), map.in_packed(packed));
    ranks_.send(packed, 0);
  }
}

void PieceTransfer::copy_stretches(const Stretches& sources, const Stretches& targets) {
  queue_.run(CopyBytes{sources, targets});
  queue_.sync();
}

std::span<std::byte> PieceTransfer::packed_for(const PieceMap& map) {
  packed_.resize(std::max<size_t>(packed_.size(), map.packed_bytes()));
  return std::span(packed_).first(map.packed_bytes());
}

}  // namespace shardlm
