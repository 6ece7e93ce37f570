#include "model/layers/block.h"

namespace shardlm {

Value LayerWeights::forward(Pass& pass, int64_t layer, Value residual) const {
  const auto add = [&](const auto& part, const Norm& input_norm, const Norm& output_norm) {
    const Branch branch{layer, residual, input_norm, output_norm, output_scale};
    return std::visit([&](const auto& kind) { return kind.forward(pass, branch); }, part);
  };
  residual = add(mixer, mixer_norm, mixer_output_norm);
  residual = pass.drop_idle_rows(residual, layer);
  return add(mlp, mlp_norm, mlp_output_norm);
}

const Split& LayerWeights::mlp_hidden() const {
  return std::visit([](const auto& kind) -> const Split& { return kind.hidden(); }, mlp);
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
  return weights;
}

}  // namespace shardlm
