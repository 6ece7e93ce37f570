#include "model/layers/block.h"

namespace shardlm {

Value LayerWeights::forward(Pass& pass, int64_t layer, Value residual) const {
  const auto add = [&](const auto& part, const Norm& input_norm, const Norm& output_norm,
                       const std::optional<StreamMixWeights>& streams) {
    const auto run = [&](const Value& input, const Value& sum) {
      const Branch branch{layer, input, sum, input_norm, output_norm, output_scale};
      return std::visit([&](const auto& kind) { return kind.forward(pass, branch); }, part);
    };
    pass.keep_only_residual();
    if (!streams) return run(residual, residual);
    const StreamMixWeights::Mix mix = streams->read(pass, residual);
    const Value output = run(mix.input, pass.zeros(mix.input, mix.input.tensor.columns));
    return streams->add(pass, residual, output, mix);
  };
  if (ngrams) residual = ngrams->forward(pass, layer, residual);
  residual = add(mixer, mixer_norm, mixer_output_norm, mixer_streams);
  residual = pass.drop_idle_rows(residual, layer);
  residual = add(mlp, mlp_norm, mlp_output_norm, mlp_streams);
  pass.keep_only_residual();
  if (input_gate) residual = input_gate->forward(pass, layer, residual);
  return residual_scale.empty() ? residual : pass.scale_residual(residual, residual_scale);
}

const Split& LayerWeights::mlp_hidden() const {
  return std::visit([](const auto& kind) -> const Split& { return kind.hidden(); }, mlp);
}

const ExpertsWeights* LayerWeights::experts() const {
  const auto* both = std::get_if<MlpAndExpertsWeights>(&mlp);
  return both != nullptr ? &both->experts : std::get_if<ExpertsWeights>(&mlp);
}

std::vector<LayerTraits> LayerSpec::traits() const {
  const auto traits_of = [](const auto& kind) { return kind.traits(); };
  std::vector<LayerTraits> parts{std::visit(traits_of, mixer), std::visit(traits_of, mlp)};
  if (mixer_streams) parts.push_back(StreamMixSpec::traits());
  if (input_gate) parts.push_back(InputGateSpec::traits());
  if (residual_scale) parts.push_back({.name = "scaled residuals", .runs_on_gpus = false});
  if (ngrams) parts.push_back(ngrams->traits());
  return parts;
}

const ExpertsSpec* LayerSpec::experts() const {
  const auto* both = std::get_if<MlpAndExpertsSpec>(&mlp);
  return both != nullptr ? &both->experts : std::get_if<ExpertsSpec>(&mlp);
}

// The order is that of training's flat buffers, which checkpoints store.
LayerWeights LayerSpec::arrange(const Arranger& arranger) const {
  LayerWeights weights{.output_scale = output_scale};
  weights.mixer_norm = arranger.norm(mixer_norm);
  std::visit([&](const auto& kind) { weights.mixer = kind.arrange(arranger); }, mixer);
  weights.mixer_output_norm = arranger.norm(mixer_output_norm);
  weights.mlp_norm = arranger.norm(mlp_norm);
  std::visit([&](const auto& kind) { weights.mlp = kind.arrange(arranger); }, mlp);
  weights.mlp_output_norm = arranger.norm(mlp_output_norm);
  if (mixer_streams) weights.mixer_streams = mixer_streams->arrange(arranger);
  if (mlp_streams) weights.mlp_streams = mlp_streams->arrange(arranger);
  if (input_gate) weights.input_gate = input_gate->arrange(arranger);
  weights.residual_scale = arranger.vector(residual_scale);
  if (ngrams) weights.ngrams = ngrams->arrange(arranger);
  return weights;
}

}  // namespace shardlm
