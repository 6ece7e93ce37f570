#include "model/decoder.h"

namespace shardlm {
namespace {

Tensor mix(Pass& pass, const Tensor& residual, const Norm& norm, const AttentionWeights& attention,
           int64_t layer) {
  return pass.attend(pass.project(residual, norm, attention.qkv), attention, layer);
}

Tensor mix(Pass& pass, const Tensor& residual, const Norm& norm, const DeltaNetWeights& delta_net,
           int64_t layer) {
  return pass.recur(residual, norm, delta_net, layer);
}

Tensor add_mlp(Pass& pass, const Tensor& residual, const LayerWeights& layer,
               const DenseMlpWeights& mlp) {
  const Tensor hidden = pass.project_and_activate(residual, layer.mlp_norm, mlp.up, mlp.activation);
  return pass.add_projection(residual, hidden, mlp.down, layer.mlp_output_norm);
}

Tensor add_mlp(Pass& pass, const Tensor& residual, const LayerWeights& layer,
               const ExpertsWeights& experts) {
  return pass.add_experts(residual, layer.mlp_norm, experts);
}

}  // namespace

Tensor Decoder::embed(Pass& pass) const {
  const auto outer = weights_.outer();
  const Tensor residual = pass.embed_tokens(outer->embedding, outer->embedding_scale);
  const std::optional<Matrix>& positions = outer->position_embedding;
  return positions ? pass.add_positions(residual, *positions) : residual;
}

Tensor Decoder::block(Pass& pass, int64_t layer, Tensor residual) const {
  const auto weights = weights_.layer(layer);
  residual = std::visit(
      [&](const auto& mixer) {
        const Tensor heads = mix(pass, residual, weights->mixer_norm, mixer, layer);
        return pass.add_projection(residual, heads, mixer.output, weights->mixer_output_norm);
      },
      weights->mixer);
  residual = pass.drop_idle_rows(residual, layer);
  return std::visit([&](const auto& mlp) { return add_mlp(pass, residual, *weights, mlp); },
                    weights->mlp);
}

void Decoder::head(Pass& pass, const Tensor& residual) const {
  const auto outer = weights_.outer();
  pass.predict(residual, outer->final_norm, outer->head);
}

Tensor Decoder::blocks(Pass& pass, Tensor residual) const {
  for (int64_t layer = layers_.begin; layer < layers_.end; ++layer) {
    residual = block(pass, layer, residual);
  }
  return residual;
}

void Decoder::forward(Pass& pass) const {
  head(pass, blocks(pass, embed(pass)));
}

}  // namespace shardlm
