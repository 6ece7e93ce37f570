// What a rank keeps of each flat buffer under each strategy, and where in one block of memory.
#pragma once

#include <span>
#include <vector>

#include "model/partition.h"
#include "train/settings.h"
#include "train/sharding/flat_layout.h"

namespace shardlm {

// What a rank keeps only its share of. Each level includes those before it.
enum class Sharding { nothing, optimizer_state, gradients, parameters };

Sharding sharding_of(StrategyKind strategy);

struct ShardSettings {
  Sharding sharding = Sharding::nothing;
  DType dtype = DType::f32;
  Partition partition;
  // Every layer is gathered into memory of its own.
  bool keep_gathered = false;
  // One layer's gradients travel while the next one's are computed.
  bool overlap = false;
  // Gradients are on the grid of device/grid.h.
  bool same_bits = false;
  // Every rank keeps the starting values of all that is trained.
  bool keeps_start = false;
};

// All tensors are [1, elements].
struct FlatBuffer {
  FlatShape shape;
  Sharding sharding = Sharding::nothing;
  Split shares;
  // This rank's share.
  Range own;
  // The elements that this rank updates: its share or, with nothing sharded, all.
  Range kept;

  // What the products read. With sharded parameters, other layers take turns in this memory.
  Tensor weights;
  // The kept elements: f32 if they are trained. It is part of `weights` where the two would agree.
  Tensor master;
  // Like `weights`, but never shared or changed. None unless the start is kept.
  Tensor start;
  // What the tape writes. With sharded gradients, other layers take turns in this memory.
  Tensor whole_gradient;
  // The kept elements. It is part of `whole_gradient` unless gradients are sharded.
  Tensor gradient;

  // This rank's share, as columns of the tensors that hold the kept elements.
  Range own_among_kept() const { return {own.begin - kept.begin, own.end - kept.begin}; }
};

struct ShardLayout {
  std::vector<Unit<FlatBuffer>> units;
  // Layer i is gathered into slot i % weight_slots, and likewise for its gradients.
  int64_t weight_slots = 0;
  int64_t gradient_slots = 0;
  // Over all trained buffers.
  int64_t kept_elements = 0;
  int64_t weight_bytes = 0;
  int64_t gradient_bytes = 0;

  int64_t bytes() const { return weight_bytes + gradient_bytes; }
  std::vector<Unit<std::byte*>> weight_addresses(
      Tensor FlatBuffer::* trained = &FlatBuffer::weights) const;
};

// The last unit, with the embedding and head, is in use at both ends of every pass. So at most its
// optimizer state is sharded. With null `memory` this gives shapes and sizes alone.
ShardLayout lay_out_shards(std::span<const Unit<FlatShape>> shapes, const ShardSettings& settings,
                           std::byte* memory = nullptr);

}  // namespace shardlm
