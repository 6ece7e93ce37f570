#include "infer/inference_pass.h"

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

Tensor InferencePass::embed_tokens(const Projection& table) {
  const Tensor residual = for_tokens(resources_.activations.residual, resources_.spec.hidden);
  resources_.queue.run(Embed{.table = table.matrix,
                             .first_id = table.outputs.share(resources_.rank).begin,
                             .ids = step_.ids,
                             .output = residual});
  resources_.link.merge(residual);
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
  resources_.queue.run(Attention{
      .qkv = qkv,
      .query_heads = weights.query_heads.size(),
      .group_size = group_size,
      .group_offset = weights.query_heads.begin % group_size,
      .query_norm = weights.query_norm,
      .key_norm = weights.key_norm,
      .rotation = spec.rope ? rotation(*spec.rope) : Tensor{},
      .scale = spec.scale,
      .window = spec.window,
      .batch = step_.batch,
      .cache = resources_.cache.layers.at(layer - resources_.cache.first_layer),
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
                                     const Projection& projection) {
  return run_and_gather({.input = input, .accumulate = true, .output = residual}, projection);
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
