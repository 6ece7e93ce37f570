#include "train/sharding/shard_layout.h"

#include <algorithm>

#include "device/arena.h"

namespace shardlm {
namespace {

using Part = FlatBuffer Unit<FlatBuffer>::*;

FlatBuffer cut(const FlatShape& shape, Sharding sharding, const Partition& partition) {
  // Shares start on cache lines, and on the blocks whose squares are summed.
  const Split blocks =
      Split::weighted(divide_up(shape.size(), square_block_elements), partition.shares);
  std::vector<int64_t> sizes;
  for (int rank = 0; rank < blocks.parts(); ++rank) {
    const Range whole = blocks.share(rank).scaled(square_block_elements);
    sizes.push_back(std::min(whole.end, shape.size()) - std::min(whole.begin, shape.size()));
  }
  const Split shares = Split::of_sizes(sizes);
  const Range own = shares.share(partition.rank);
  return {shape, sharding, shares, own,
          sharding == Sharding::nothing ? Range{0, shape.size()} : own};
}

// Gives each buffer a whole tensor: in turn from `count` slots if it is sharded as far as `level`,
// and otherwise one of its own.
void place_whole(std::span<Unit<FlatBuffer>> units, Part part, Tensor FlatBuffer::* whole,
                 Sharding level, int64_t count, DType dtype, Arena& arena) {
  std::vector<int64_t> slot_sizes(count);
  for (int64_t index = 0; index < std::ssize(units); ++index) {
    const FlatBuffer& buffer = units[index].*part;
    int64_t& size = slot_sizes[index % count];
    if (buffer.sharding >= level) size = std::max(size, buffer.shape.size());
  }
  std::vector<std::byte*> slots(count);
  std::ranges::transform(slot_sizes, slots.begin(),
                         [&](int64_t size) { return arena.take(size * size_of(dtype)); });
  for (int64_t index = 0; index < std::ssize(units); ++index) {
    FlatBuffer& buffer = units[index].*part;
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

std::vector<Unit<std::byte*>> ShardLayout::weight_addresses(Tensor FlatBuffer::* trained) const {
  std::vector<Unit<std::byte*>> addresses;
  addresses.reserve(units.size());
  for (const Unit<FlatBuffer>& unit : units) {
    addresses.push_back(
        {(unit.trained.*trained).data, unit.frozen.weights.data, unit.quantized.weights.data});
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
                            cut(shape.frozen, frozen, settings.partition),
                            cut(shape.quantized, frozen, settings.partition)});
  }

  Arena arena(memory);
  for (const Part part :
       {&Unit<FlatBuffer>::trained, &Unit<FlatBuffer>::frozen, &Unit<FlatBuffer>::quantized}) {
    place_whole(layout.units, part, &FlatBuffer::weights, Sharding::parameters, layout.weight_slots,
                part == &Unit<FlatBuffer>::quantized ? DType::i32 : settings.dtype, arena);
  }
  for (auto& [trained, frozen, quantized] : layout.units) {
    place_master(trained, DType::f32, arena);
    place_master(frozen, settings.dtype, arena);
    place_master(quantized, DType::i32, arena);
    if (settings.keeps_start) trained.start = arena.take(settings.dtype, 1, trained.shape.size());
    layout.kept_elements += trained.kept.size();
  }
  layout.weight_bytes = arena.used_bytes();

  const DType sums = settings.same_bits ? DType::f64 : DType::f32;
  place_whole(layout.units, &Unit<FlatBuffer>::trained, &FlatBuffer::whole_gradient,
              Sharding::gradients, layout.gradient_slots, sums, arena);
  for (auto& [trained, frozen, quantized] : layout.units) {
    trained.gradient = trained.sharding >= Sharding::gradients
                           ? arena.take(sums, 1, trained.kept.size())
                           : trained.whole_gradient.slice_columns(trained.kept);
  }
  layout.gradient_bytes = arena.used_bytes() - layout.weight_bytes;
  return layout;
}

}  // namespace shardlm
