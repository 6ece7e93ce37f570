#include "model/decoder.h"

namespace shardlm {
namespace {

Tensor add_mixer(Pass& pass, const Tensor& residual, const Norm& norm,
                 const AttentionWeights& attention, int64_t layer) {
  const Tensor qkv = pass.project(residual, norm, attention.qkv);
  const Tensor heads = pass.attend(qkv, attention, layer);
  return pass.add_projection(residual, heads, attention.output);
}

Tensor add_mlp(Pass& pass, const Tensor& residual, const Norm& norm, const DenseMlpWeights& mlp) {
  const Tensor hidden = pass.project_and_activate(residual, norm, mlp.up, mlp.activation);
  return pass.add_projection(residual, hidden, mlp.down);
}

}  // namespace

Tensor Decoder::embed(Pass& pass) const {
  const auto outer = weights_.outer();
  const Tensor residual = pass.embed_tokens(outer->embedding);
  const std::optional<Matrix>& positions = outer->position_embedding;
  return positions ? pass.add_positions(residual, *positions) : residual;
}

Tensor Decoder::block(Pass& pass, int64_t layer, Tensor residual) const {
  const auto weights = weights_.layer(layer);
  residual = std::visit(
      [&](const auto& mixer) {
        return add_mixer(pass, residual, weights->mixer_norm, mixer, layer);
      },
      weights->mixer);
  residual = pass.drop_idle_rows(residual, layer);
  return std::visit(
      [&](const auto& mlp) { return add_mlp(pass, residual, weights->mlp_norm, mlp); },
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
