#include "infer/step/workspace.h"

#include "device/idle_queue.h"
#include "infer/step/inference_pass.h"

namespace shardlm {
namespace {

Activations take_lasting(const ModelSpec& spec, const WeightLayout& weights, StepLimits limits,
                         Arena& arena) {
  int64_t hidden_rows = weights.assistant || spec.embeds ? limits.logit_rows() : 0;
  if (weights.prediction_head) hidden_rows = limits.tokens;
  Activations activations{
      .residual = arena.take(DType::f32, limits.tokens, spec.carried_columns()),
      .predicting = arena.take(DType::f32, limits.logit_rows(), spec.carried_columns()),
      .logits = arena.take(DType::f32, spec.embeds ? 1 : limits.logit_rows(),
                           weights.outer.head.outputs.total()),
      .hidden = arena.take(DType::f32, hidden_rows, spec.hidden),
      .operand_dtype = activation_dtype(weights.format)};
  for (const RopeSpec& rope : spec.ropes) {
    const int64_t pairs = std::ssize(rope.frequencies);
    activations.frequencies.push_back(arena.take(DType::f32, 1, pairs));
    activations.rotations.push_back(arena.take(DType::f32, limits.tokens, 2 * pairs));
  }
  return activations;
}

}  // namespace

Activations lay_out_activations(const ModelSpec& spec, const WeightLayout& weights,
                                StepLimits limits, std::byte* memory) {
  Arena arena(memory);
  Activations activations = take_lasting(spec, weights, limits, arena);
  IdleQueue queue;
  IdleLink link;
  activations.footprint = rehearse_layers(spec, weights, limits, queue, link);
  activations.scratch = arena.take(activations.footprint.scratch_bytes);
  activations.bytes = arena.used_bytes();
  return activations;
}

Footprint rehearse_layers(const ModelSpec& spec, const WeightLayout& weights, StepLimits size,
                          Queue& queue, TensorLink& link) {
  Arena nowhere(nullptr);
  const Activations activations = take_lasting(spec, weights, size, nowhere);
  const KvCache cache = lay_out_kv_cache(weights, {});
  std::vector<AdapterRows> adapters;
  adapters.reserve(spec.adapters.size());
  for (const AdapterId adapter : spec.adapters) {
    adapters.push_back({adapter, {0, size.tokens}, {0, size.logit_rows()}});
  }
  // As on a CPU, whose rounded gathers take more scratch than a GPU needs.
  InferencePass pass({queue, link, weights.rank, spec, activations, cache, /*gathers_logits=*/false,
                      /*rounds_gathered_inputs=*/true},
                     {.ids = nowhere.take(DType::i32, 1, size.tokens),
                      .positions = nowhere.take(DType::i32, 1, size.tokens),
                      .predicting = nowhere.take(DType::i32, 1, size.logit_rows()),
                      .adapters = adapters});
  const OuterWeights& outer = weights.outer;
  const auto residual_in = [&](const Tensor& rows) {
    return Value{rows.slice_columns({0, spec.residual_columns()})};
  };
  if (!outer.embedding.matrices.empty()) {
    outer.embed(pass);
    const Value input = outer.read_for_head(pass, residual_in(activations.predicting));
    // The head itself takes scratch only for an adapter.
    for (const auto& [adapter, term] : outer.head.terms) {
      pass.linear(input, {.matrices = {term.a}}, {});
    }
  }
  Value residual = residual_in(activations.residual);
  int64_t index = weights.layer_range.begin;
  for (const LayerWeights& layer : weights.layers) {
    residual = layer.forward(pass, index++, residual);
  }
  if (const auto& head = weights.prediction_head) head->forward(pass, {activations.residual});
  if (weights.assistant) {
    weights.assistant->forward(pass, {activations.predicting.slice_columns({0, spec.hidden})});
  }
  return pass.footprint();
}

}  // namespace shardlm
