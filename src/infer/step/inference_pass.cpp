#include "infer/step/inference_pass.h"

#include <array>
#include <utility>

#include "comm/profiled.h"

namespace shardlm {
namespace {

Tensor start_of(const Tensor& storage, int64_t rows, int64_t columns) {
  return Tensor::dense(storage.data, storage.dtype, rows, columns);
}

// Only the host runs experts, and there a step's choices can be read at once.
Range choices_of(const Choices& choices, int64_t expert) {
  const int32_t* bounds = choices.bounds.row<int32_t>(0);
  return {bounds[expert], bounds[expert + 1]};
}

// An expert's rows, among those of its bank's choices.
Tensor rows_of_expert(const Tensor& rows, const ExpertBank& bank, const Choices& choices,
                      int64_t expert) {
  const int64_t first = choices_of(choices, bank.experts.begin).begin;
  const Range own = choices_of(choices, expert);
  return rows.slice_rows({own.begin - first, own.end - first});
}

}  // namespace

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
  run_projection({.input = input, .norm = norm, .output = output}, projection);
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
    run_projection({.input = residual, .norm = norm, .output = output}, projection);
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
    const Tensor values =
        start_of(storage, bank.choices.size() * residual.rows, bank.hidden.total());
    run_experts_up(residual, norm, bank, choices,
                   values.slice_columns(bank.hidden.share(resources_.rank)));
    resources_.link.all_gather_columns(values, bank.hidden);
    hidden.at(index) = values;
    storage.data = values.row(values.rows);
  }
  for (size_t index = 0; index < weights.banks.size(); ++index) {
    add_experts_down(hidden.at(index), weights.banks[index], choices,
                     residual.slice_columns(weights.outputs.share(resources_.rank)));
  }
  resources_.link.all_gather_columns(residual, weights.outputs);
  return residual;
}

void InferencePass::run_experts_up(const Tensor& residual, const Norm& norm, const ExpertBank& bank,
                                   const Choices& choices, const Tensor& values) {
  ExpertsUp kernel{
      .input = residual, .norm = norm, .weights = bank.up, .choices = choices.of(bank.experts)};
  if (bank.up.front().shape.gated) {
    kernel.activation = bank.activation;
    kernel.output = values;
    resources_.queue.run(kernel);
    return;
  }
  if (values.empty()) return;
  kernel.output = start_of(resources_.activations.unactivated, values.rows, 2 * values.columns);
  resources_.queue.run(kernel);
  for (const AdaptedExpert& adapted : bank.adapted) {
    const Range own = choices_of(choices, adapted.expert);
    if (own.empty() || adapted.up.empty()) continue;
    const Tensor input = start_of(resources_.activations.projected, own.size(), residual.columns);
    resources_.queue.run(SelectRows{
        .input = residual, .indices = choices.tokens.slice_columns(own), .output = input});
    add_term(input, norm, adapted.up, rows_of_expert(kernel.output, bank, choices, adapted.expert));
  }
  activate(kernel.output, bank.activation, values);
}

void InferencePass::add_experts_down(const Tensor& values, const ExpertBank& bank,
                                     const Choices& choices, const Tensor& output) {
  resources_.queue.run(ExpertsDown{.input = values,
                                   .weights = bank.down,
                                   .choices = choices.of(bank.experts),
                                   .output = output});
  for (const auto& [expert, up, down] : bank.adapted) {
    const Tensor input = rows_of_expert(values, bank, choices, expert);
    if (input.empty() || down.empty()) continue;
    const Tensor reduced = Tensor::dense(resources_.activations.reduced.data, values.dtype,
                                         input.rows, down.a.shape.outputs);
    resources_.queue.run(Linear{.input = input, .weights = down.a, .output = reduced});
    resources_.queue.run(ExpertsDown{.input = reduced,
                                     .weights = {&down.parts.front().b, 1},
                                     .choices = choices.of({expert, expert + 1}),
                                     .output = output});
  }
}

Choices InferencePass::route(const Tensor& residual, const Norm& norm,
                             const ExpertsWeights& weights) {
  const int64_t experts = weights.router.matrix.shape.outputs;
  const Tensor scores =
      for_tokens(resources_.activations.projected, experts).slice_rows({0, residual.rows});
  run_projection({.input = residual, .norm = norm, .output = scores}, weights.router);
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
  return start_of(storage, step_.ids.columns, columns);
}

Tensor InferencePass::rotation(int rope) const {
  return resources_.activations.rotations.at(rope).slice_rows({0, step_.ids.columns});
}

void InferencePass::run_projection(Linear kernel, const Projection& projection) {
  kernel.weights = projection.matrix;
  kernel.bias = projection.bias;
  if (projection.term.empty()) {
    resources_.queue.run(kernel);
    return;
  }
  const Tensor output = kernel.output;
  const int64_t rows = projection.matrix.shape.outputs;
  const Activation activation = std::exchange(kernel.activation, Activation::none);
  const bool sums_are_output =
      activation == Activation::none && output.columns == rows && output.dtype == DType::f32;
  if (!sums_are_output) {
    kernel.output = start_of(resources_.activations.unactivated, output.rows, rows);
  }
  resources_.queue.run(kernel);
  add_term(kernel.input, kernel.norm, projection.term, kernel.output);
  if (!sums_are_output) activate(kernel.output, activation, output);
}

// Every rank has the whole input, so each works out A x for itself, and nothing is exchanged.
void InferencePass::add_term(const Tensor& input, const Norm& norm, const LowRankTerm& term,
                             const Tensor& sums) {
  const Tensor reduced = start_of(resources_.activations.reduced, input.rows, term.a.shape.outputs);
  resources_.queue.run(Linear{.input = input, .norm = norm, .weights = term.a, .output = reduced});
  for (const LowRankTerm::Part& part : term.parts) {
    resources_.queue.run(Linear{.input = reduced.slice_columns(part.inputs),
                                .weights = part.b,
                                .accumulate = true,
                                .output = sums.slice_columns(part.outputs)});
  }
}

void InferencePass::activate(const Tensor& sums, Activation activation, const Tensor& output) {
  const bool rounds = output.dtype != DType::f32;
  const Tensor activated =
      rounds ? start_of(resources_.activations.activated, output.rows, output.columns) : output;
  resources_.queue.run(Activate{.input = sums, .activation = activation, .output = activated});
  if (rounds) resources_.queue.run(Convert{.input = activated, .output = output});
}

void InferencePass::run_own_share(Linear kernel, const Projection& projection) {
  if (kernel.output.empty()) return;
  kernel.output = kernel.output.slice_columns(projection.outputs.share(resources_.rank));
  run_projection(kernel, projection);
}

Tensor InferencePass::run_and_gather(const Linear& kernel, const Projection& projection) {
  if (kernel.output.empty()) return kernel.output;
  run_own_share(kernel, projection);
  resources_.link.all_gather_columns(kernel.output, projection.outputs);
  return kernel.output;
}

}  // namespace shardlm
