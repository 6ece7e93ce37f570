#include "train/sharding/shard_layout.h"

#include <algorithm>

#include "device/arena.h"

namespace shardlm {
namespace {

// Shares of any size start on cache lines.
constexpr int64_t share_granule = 32;

using Half = FlatBuffer Unit<FlatBuffer>::*;

FlatBuffer cut(const FlatShape& shape, Sharding sharding, const Partition& partition) {
  const Split shares = Split::weighted(shape.size(), partition.shares, share_granule);
  const Range own = shares.share(partition.rank);
  return {shape, sharding, shares, own,
          sharding == Sharding::nothing ? Range{0, shape.size()} : own};
}

// Gives each buffer a whole tensor: in turn from `count` slots if it is sharded as far as `level`,
// and otherwise one of its own.
void place_whole(std::span<Unit<FlatBuffer>> units, Half half, Tensor FlatBuffer::* whole,
                 Sharding level, int64_t count, DType dtype, Arena& arena) {
  std::vector<int64_t> slot_sizes(count);
  for (int64_t index = 0; index < std::ssize(units); ++index) {
    const FlatBuffer& buffer = units[index].*half;
    int64_t& size = slot_sizes[index % count];
    if (buffer.sharding >= level) size = std::max(size, buffer.shape.size());
  }
  std::vector<std::byte*> slots(count);
  std::ranges::transform(slot_sizes, slots.begin(),
                         [&](int64_t size) { return arena.take(size * size_of(dtype)); });
  for (int64_t index = 0; index < std::ssize(units); ++index) {
    FlatBuffer& buffer = units[index].*half;
    const int64_t size = buffer.shape.size();
    buffer.*whole = buffer.sharding >= level ? Tensor::dense(slots[index % count], dtype, 1, size)
                                             : arena.take(dtype, 1, size);
  }
}

void place_master(FlatBuffer& buffer, DType dtype, Arena& arena) {
  const bool is_separate = buffer.sharding == Sharding::parameters || dtype != buffer.weights.dtype;
  buffer.master = is_separate ? arena.take(dtype, 1, buffer.kept.size())
                              : buffer.weights.slice_columns(buffer.kept);
}

}  // namespace

Sharding sharding_of(StrategyKind strategy) {
  switch (strategy) {
    case StrategyKind::ddp:
      return Sharding::nothing;
    case StrategyKind::zero1:
      return Sharding::optimizer_state;
    case StrategyKind::zero2:
      return Sharding::gradients;
    case StrategyKind::zero3:
    case StrategyKind::fsdp:
      break;
  }
  return Sharding::parameters;
}

std::vector<Unit<std::byte*>> ShardLayout::weight_addresses() const {
  std::vector<Unit<std::byte*>> addresses;
  addresses.reserve(units.size());
  for (const auto& [trained, frozen] : units) {
    addresses.push_back({trained.weights.data, frozen.weights.data});
  }
  return addresses;
}

ShardLayout lay_out_shards(std::span<const Unit<FlatShape>> shapes, const ShardSettings& settings,
                           std::byte* memory) {
  ShardLayout layout{.weight_slots = settings.keep_gathered ? std::ssize(shapes) : 2,
                     .gradient_slots = settings.overlap ? 2 : 1};
  for (const Unit<FlatShape>& shape : shapes) {
    const Sharding sharding = &shape == &shapes.back()
                                  ? std::min(settings.sharding, Sharding::optimizer_state)
                                  : settings.sharding;
    // A frozen buffer has nothing but its parameters to shard.
    const Sharding frozen = sharding == Sharding::parameters ? sharding : Sharding::nothing;
    layout.units.push_back({cut(shape.trained, sharding, settings.partition),
                            cut(shape.frozen, frozen, settings.partition)});
  }

  Arena arena(memory);
  for (const Half half : {&Unit<FlatBuffer>::trained, &Unit<FlatBuffer>::frozen}) {
    place_whole(layout.units, half, &FlatBuffer::weights, Sharding::parameters, layout.weight_slots,
                settings.dtype, arena);
  }
  for (auto& [trained, frozen] : layout.units) {
    place_master(trained, DType::f32, arena);
    place_master(frozen, settings.dtype, arena);
    layout.kept_elements += trained.kept.size();
  }
  layout.weight_bytes = arena.used_bytes();

  place_whole(layout.units, &Unit<FlatBuffer>::trained, &FlatBuffer::whole_gradient,
              Sharding::gradients, layout.gradient_slots, DType::f32, arena);
  for (auto& [trained, frozen] : layout.units) {
    trained.gradient = trained.sharding >= Sharding::gradients
                           ? arena.take(DType::f32, 1, trained.kept.size())
                           : trained.whole_gradient.slice_columns(trained.kept);
  }
  layout.gradient_bytes = arena.used_bytes() - layout.weight_bytes;
  return layout;
}

}  // namespace shardlm
