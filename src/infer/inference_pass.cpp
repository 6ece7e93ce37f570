#include "infer/inference_pass.h"

#include <array>

#include "comm/profiled.h"

namespace shardlm {

InferencePass::InferencePass(const Resources& resources, const StepTensors& step)
    : resources_(resources), step_(step) {
  for (int rope = 0; rope < std::ssize(resources_.spec.ropes); ++rope) {
    resources_.queue.run(RopeAngles{.positions = step_.positions,
                                    .frequencies = resources_.activations.frequencies[rope],
                                    .scale = resources_.spec.ropes[rope].scale,
                                    .output = rotation(rope)});
  }
}

Tensor InferencePass::embed_tokens(const Projection& table, float scale) {
  const Tensor residual = for_tokens(resources_.activations.residual, resources_.spec.hidden);
  resources_.queue.run(Embed{.table = table.matrix,
                             .first_id = table.outputs.share(resources_.rank).begin,
                             .ids = step_.ids,
                             .output = residual});
  resources_.link.merge(residual);
  if (scale != 1) {
    resources_.queue.run(Convert{.input = residual, .output = residual, .scale = scale});
  }
  return residual;
}

Tensor InferencePass::add_positions(const Tensor& residual, const Matrix& table) {
  resources_.queue.run(
      Embed{.table = table, .ids = step_.positions, .accumulate = true, .output = residual});
  return residual;
}

Tensor InferencePass::project(const Tensor& input, const Norm& norm, const Projection& projection) {
  mark_part(resources_.queue, "attention");
  const Tensor output =
      for_tokens(resources_.activations.projected, projection.matrix.shape.outputs);
  resources_.queue.run(Linear{.input = input,
                              .norm = norm,
                              .weights = projection.matrix,
                              .bias = projection.bias,
                              .output = output});
  return output;
}

Tensor InferencePass::attend(const Tensor& qkv, const AttentionWeights& weights, int64_t layer) {
  const AttentionSpec& spec = weights.spec;
  const int64_t group_size = spec.query_heads / spec.kv_heads;
  const Tensor heads = for_tokens(resources_.activations.gathered, weights.outputs.total());
  const Tensor own_heads = heads.slice_columns(weights.outputs.share(resources_.rank));
  const int64_t first_gate = qkv.columns - (spec.gated ? own_heads.columns : 0);
  const LayerCache& cache = resources_.cache.of(layer);
  resources_.queue.run(Attention{
      .qkv = qkv.slice_columns({0, first_gate}),
      .query_heads = weights.query_heads.size(),
      .group_size = group_size,
      .group_offset = weights.query_heads.begin % group_size,
      .query_norm = weights.query_norm,
      .key_norm = weights.key_norm,
      .rotation = spec.rope ? rotation(*spec.rope) : Tensor{},
      .scale = spec.scale,
      .window = spec.window,
      .batch = cache.is_local ? step_.local_batch : step_.batch,
      .cache = cache.pages,
      .output = own_heads,
  });
  if (spec.gated) {
    resources_.queue.run(SigmoidGate{qkv.slice_columns({first_gate, qkv.columns}), own_heads});
  }
  resources_.link.all_gather_columns(heads, weights.outputs);
  return heads;
}

Tensor InferencePass::recur(const Tensor& residual, const Norm& norm,
                            const DeltaNetWeights& weights, int64_t layer) {
  mark_part(resources_.queue, "DeltaNet");
  const int64_t first_control = weights.inputs.matrix.shape.outputs;
  const Tensor projected = for_tokens(resources_.activations.projected,
                                      first_control + weights.controls.matrix.shape.outputs);
  const auto project_to = [&](const Projection& projection, Range columns) {
    const Tensor output = projected.slice_columns(columns);
    resources_.queue.run(
        Linear{.input = residual, .norm = norm, .weights = projection.matrix, .output = output});
    return output;
  };
  const int64_t group_size = weights.spec.value_heads / weights.spec.key_heads;
  const Tensor heads = for_tokens(resources_.activations.gathered, weights.outputs.total());
  resources_.queue.run(DeltaRule{
      .inputs = project_to(weights.inputs, {0, first_control}),
      .controls = project_to(weights.controls, {first_control, projected.columns}),
      .filters = weights.filters,
      .activation = weights.spec.activation,
      .log_rates = weights.log_rates,
      .step_biases = weights.step_biases,
      .group_size = group_size,
      .group_offset = weights.value_heads.begin % group_size,
      .norm = weights.norm,
      .runs = step_.batch.runs,
      .state_runs = step_.state_runs,
      .states = resources_.cache.of(layer).states,
      .output = heads.slice_columns(weights.outputs.share(resources_.rank)),
  });
  resources_.link.all_gather_columns(heads, weights.outputs);
  return heads;
}

Tensor InferencePass::project_and_activate(const Tensor& input, const Norm& norm,
                                           const Projection& projection, Activation activation) {
  mark_part(resources_.queue, "MLP");
  const Tensor hidden = for_tokens(resources_.activations.gathered, projection.outputs.total())
                            .slice_rows({0, input.rows});
  return run_and_gather({.input = input, .norm = norm, .activation = activation, .output = hidden},
                        projection);
}

Tensor InferencePass::add_projection(const Tensor& residual, const Tensor& input,
                                     const Projection& projection, const Norm& norm) {
  if (norm.kind == NormKind::none || residual.empty()) {
    return run_and_gather({.input = input, .accumulate = true, .output = residual}, projection);
  }
  const Tensor branch =
      for_tokens(resources_.activations.projected, residual.columns).slice_rows({0, residual.rows});
  run_and_gather({.input = input, .output = branch}, projection);
  resources_.queue.run(Normalize{.input = branch, .norm = norm, .output = branch});
  resources_.queue.run(Convert{.input = branch, .accumulate = true, .output = residual});
  return residual;
}

Tensor InferencePass::add_experts(const Tensor& residual, const Norm& norm,
                                  const ExpertsWeights& weights) {
  if (residual.empty()) return residual;
  mark_part(resources_.queue, "experts");
  const Choices choices = route(residual, norm, weights);

  // Every bank reads the residual before any adds to it.
  std::array<Tensor, 2> hidden;
  Tensor storage = resources_.activations.gathered;
  for (size_t index = 0; index < weights.banks.size(); ++index) {
    const ExpertBank& bank = weights.banks[index];
    const Tensor values = Tensor::dense(storage.data, storage.dtype,
                                        bank.choices.size() * residual.rows, bank.hidden.total());
    resources_.queue.run(
        ExpertsUp{.input = residual,
                  .norm = norm,
                  .weights = bank.up,
                  .activation = bank.activation,
                  .choices = choices.of(bank.experts),
                  .output = values.slice_columns(bank.hidden.share(resources_.rank))});
    resources_.link.all_gather_columns(values, bank.hidden);
    hidden.at(index) = values;
    storage.data = values.row(values.rows);
  }
  for (size_t index = 0; index < weights.banks.size(); ++index) {
    const ExpertBank& bank = weights.banks[index];
    resources_.queue.run(
        ExpertsDown{.input = hidden.at(index),
                    .weights = bank.down,
                    .choices = choices.of(bank.experts),
                    .output = residual.slice_columns(weights.outputs.share(resources_.rank))});
  }
  resources_.link.all_gather_columns(residual, weights.outputs);
  return residual;
}

Choices InferencePass::route(const Tensor& residual, const Norm& norm,
                             const ExpertsWeights& weights) {
  const int64_t experts = weights.router.shape.outputs;
  const Tensor scores =
      for_tokens(resources_.activations.projected, experts).slice_rows({0, residual.rows});
  resources_.queue.run(
      Linear{.input = residual, .norm = norm, .weights = weights.router, .output = scores});
  const Choices choices = resources_.activations.choices.of({0, experts});
  resources_.queue.run(Route{.scores = scores,
                             .shared = weights.shared,
                             .chosen = weights.chosen,
                             .normalizes = weights.normalizes,
                             .choices = choices});
  return choices;
}

Tensor InferencePass::drop_idle_rows(const Tensor& residual, int64_t layer) {
  if (layer + 1 < std::ssize(resources_.spec.layers)) return residual;
  const Tensor kept = resources_.activations.predicting.slice_rows({0, step_.predicting.columns});
  resources_.queue.run(SelectRows{.input = residual, .indices = step_.predicting, .output = kept});
  return kept;
}

void InferencePass::predict(const Tensor& residual, const Norm& norm, const Projection& head) {
  mark_part(resources_.queue, "head");
  const Tensor logits = resources_.activations.logits.slice_rows(
      {step_.first_logit_row, step_.first_logit_row + residual.rows});
  const Linear kernel{.input = residual, .norm = norm, .output = logits};
  if (resources_.gathers_logits) {
    run_and_gather(kernel, head);
  } else {
    run_own_share(kernel, head);
  }
}

Tensor InferencePass::for_tokens(const Tensor& storage, int64_t columns) const {
  return Tensor::dense(storage.data, storage.dtype, step_.ids.columns, columns);
}

Tensor InferencePass::rotation(int rope) const {
  return resources_.activations.rotations.at(rope).slice_rows({0, step_.ids.columns});
}

void InferencePass::run_own_share(Linear kernel, const Projection& projection) {
  if (kernel.output.empty()) return;
  kernel.weights = projection.matrix;
  kernel.bias = projection.bias;
  kernel.output = kernel.output.slice_columns(projection.outputs.share(resources_.rank));
  resources_.queue.run(kernel);
}

Tensor InferencePass::run_and_gather(const Linear& kernel, const Projection& projection) {
  if (kernel.output.empty()) return kernel.output;
  run_own_share(kernel, projection);
  resources_.link.all_gather_columns(kernel.output, projection.outputs);
  return kernel.output;
}

}  // namespace shardlm
