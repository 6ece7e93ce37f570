#include "model/spec.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <set>

#include "formats/weights/tensor_names.h"

#include "base/error.h"

namespace shardlm {

namespace {

std::optional<int64_t> kv_layer_of(const LayerSpec& layer) {
  const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
  return attention != nullptr ? attention->kv_layer : std::nullopt;
}

}  // namespace

int64_t ModelSpec::carried_columns() const {
  return residual_columns() + (layer_inputs ? parameters.at(layer_inputs->table).columns : 0);
}

std::optional<int64_t> ModelSpec::first_lending_layer() const {
  std::optional<int64_t> first;
  for (const LayerSpec& layer : layers) {
    if (const auto lender = kv_layer_of(layer)) first = std::min(*lender, first.value_or(*lender));
  }
  return first;
}

int64_t ModelSpec::last_caching_layer() const {
  int64_t last = std::ssize(layers) - 1;
  while (last > 0 && kv_layer_of(layers[last])) {
    --last;
  }
  return last;
}

std::vector<LayerTraits> ModelSpec::layer_traits() const {
  std::vector<LayerTraits> traits;
  for (const LayerSpec& layer : layers) {
    std::ranges::copy(layer.traits(), std::back_inserter(traits));
  }
  if (logit_cap != 0) traits.push_back({.name = "capped logits", .runs_on_gpus = false});
  return traits;
}

std::string ModelSpec::layers_without(bool LayerTraits::* trait) const {
  std::set<std::string_view> names;
  for (const LayerTraits& traits : layer_traits()) {
    if (!(traits.*trait)) names.insert(traits.name);
  }
  if (names.size() < 2) return fmt::to_string(fmt::join(names, ""));
  return fmt::format("{} and {}", fmt::join(names.begin(), std::prev(names.end()), ", "),
                     *names.rbegin());
}

bool ModelSpec::has_experts() const {
  return std::ranges::any_of(layers, &LayerSpec::experts);
}

void ModelSpec::drop_head() {
  embeds = true;
  if (head == embedding) return;
  invariant(head + 1 == std::ssize(parameters), "a head of its own is the last parameter");
  unused_modules.push_back(parameters.back().name.substr(0, parameters.back().name.rfind('.')));
  parameters.pop_back();
  head = embedding;
}

void ModelSpec::drop_drafter() {
  prediction_head.reset();
  assistant.reset();
  std::erase_if(parameters,
                [](const Parameter& parameter) { return is_in_prediction_head(parameter.name); });
}

int64_t ModelSpec::ngram_table_bytes() const {
  int64_t bytes = 0;
  for (const LayerSpec& layer : layers) {
    if (layer.ngrams) bytes += layer.ngrams->table.stored_bytes;
  }
  return bytes;
}

void ModelSpec::stretch_context(std::optional<int64_t> tokens) {
  if (!long_rope || tokens <= context) return;
  ropes.front() = long_rope->rope;
  context = long_rope->context;
  long_rope.reset();
}

}  // namespace shardlm
