#include "infer/cache/piece_map.h"

#include <array>

namespace shardlm {
namespace {

constexpr int64_t float_bytes = sizeof(float);

// Null if the rank's stage lacks it.
const LayerWeights* find_layer(const WeightLayout& weights, int64_t layer) {
  if (weights.layer_range.contains(layer))
    return &weights.layers[layer - weights.layer_range.begin];
  const auto& head = weights.prediction_head;
  return head && head->layer == layer ? &head->block : nullptr;
}

// A saved state has no tentative tokens, and so no journal.
int64_t saved_bytes(const HistoryShape& shape) {
  return float_bytes * shape.reach() * shape.channels;
}

}  // namespace

PieceMap::PieceMap(PieceKind kind, const WeightLayout& whole, const WeightLayout& own) {
  const KvCache own_cache = lay_out_kv_cache(own, {});
  const KvCache whole_cache = lay_out_kv_cache(whole, {});
  for (const auto& [layer, all] : whole_cache.layers) {
    const LayerWeights* weights = find_layer(own, layer);
    if (kind == PieceKind::state) {
      if (weights != nullptr) add_state(layer, all, *weights);
      whole_bytes_ += all.states.shape.state_bytes() + saved_bytes(all.history.shape);
    } else if (all.is_local == (kind == PieceKind::window_page)) {
      if (weights != nullptr) add_pages(layer, all, own_cache.layers.at(layer), *weights);
      whole_bytes_ += all.pages.shape.page_bytes() + all.index.shape.page_bytes();
    }
  }
  std::erase_if(stretches_, [](const Stretch& stretch) { return stretch.bytes == 0; });
  for (const Stretch& stretch : stretches_) {
    packed_bytes_ += stretch.bytes;
  }
}

void PieceMap::add_pages(int64_t layer, const LayerCache& whole, const LayerCache& own,
                         const LayerWeights& weights) {
  const auto* attention = std::get_if<AttentionWeights>(&weights.mixer);
  if (attention == nullptr) return;
  const KvShape& shape = whole.pages.shape;
  stretches_.push_back({layer, Store::pages, 0,
                        whole_bytes_ + (attention->kv_heads.begin * shape.head_bytes()),
                        own.pages.shape.page_bytes()});
  stretches_.push_back(
      {layer, Store::index, 0, whole_bytes_ + shape.page_bytes(), own.index.shape.page_bytes()});
}

void PieceMap::add_state(int64_t layer, const LayerCache& whole, const LayerWeights& weights) {
  const StateShape& shape = whole.states.shape;
  stretches_.push_back({layer, Store::history, 0, whole_bytes_ + shape.state_bytes(),
                        saved_bytes(whole.history.shape)});
  const auto* net = std::get_if<DeltaNetWeights>(&weights.mixer);
  if (net == nullptr) return;

  // The matrices, and then the convolution's rows of queries, keys and values.
  std::vector floats{net->value_heads.scaled(shape.head_floats())};
  const int64_t key_width = shape.key_heads * shape.key_dim;
  for (int64_t row = 0; row + 1 < shape.taps; ++row) {
    const int64_t start = (shape.value_heads * shape.head_floats()) + (row * shape.channels());
    floats.push_back(shifted(net->key_heads.scaled(shape.key_dim), start));
    floats.push_back(shifted(net->key_heads.scaled(shape.key_dim), start + key_width));
    floats.push_back(shifted(net->value_heads.scaled(shape.value_dim), start + (2 * key_width)));
  }
  int64_t own_offset = 0;
  for (const Range range : floats) {
    const Range bytes = range.scaled(float_bytes);
    stretches_.push_back(
        {layer, Store::states, own_offset, whole_bytes_ + bytes.begin, bytes.size()});
    own_offset += bytes.size();
  }
}

Stretches PieceMap::in_whole(std::span<std::byte> whole) const {
  Stretches places;
  places.reserve(stretches_.size());
  for (const Stretch& stretch : stretches_) {
    places.push_back(whole.subspan(stretch.whole_offset, stretch.bytes));
  }
  return places;
}

Stretches PieceMap::in_packed(std::span<std::byte> packed) const {
  Stretches places;
  places.reserve(stretches_.size());
  for (const Stretch& stretch : stretches_) {
    places.push_back(packed.first(stretch.bytes));
    packed = packed.subspan(stretch.bytes);
  }
  return places;
}

Stretches PieceMap::in_cache(const KvCache& cache, int32_t piece) const {
  Stretches places;
  places.reserve(stretches_.size());
  for (const Stretch& stretch : stretches_) {
    const LayerCache& layer = cache.layers.at(stretch.layer);
    // In the order of Store.
    const auto [data, piece_bytes] =
        std::array{std::pair(layer.pages.data, layer.pages.shape.page_bytes()),
                   std::pair(layer.index.data, layer.index.shape.page_bytes()),
                   std::pair(layer.states.data, layer.states.shape.slot_bytes()),
                   std::pair(layer.history.data, layer.history.shape.slot_bytes())}
            .at(static_cast<size_t>(stretch.store));
    places.emplace_back(data + (piece * piece_bytes) + stretch.own_offset, stretch.bytes);
  }
  return places;
}

}  // namespace shardlm
