#include "model/weights/weights.h"

namespace shardlm {

OuterWeights arrange_outer(const ModelSpec& spec, const Arranger& arranger) {
  OuterWeights outer{.embedding = arranger.table(spec.embedding),
                     .embedding_scale = spec.embedding_scale};
  if (const auto positions = spec.position_embedding) {
    outer.position_embedding = arranger.whole({.weight = *positions}).matrices[0];
  }
  outer.final_norm = arranger.norm(spec.final_norm);
  outer.head = spec.head == spec.embedding ? outer.embedding : arranger.table(spec.head);
  if (spec.layer_inputs) outer.layer_inputs = spec.layer_inputs->arrange(arranger);
  if (spec.final_mix) outer.final_mix = spec.final_mix->arrange(arranger);
  return outer;
}

Value OuterWeights::embed(Pass& pass) const {
  Value residual = pass.embed(embedding, embedding_scale);
  if (position_embedding) residual = pass.add_positions(residual, *position_embedding);
  if (layer_inputs) layer_inputs->forward(pass, residual);
  return final_mix ? pass.repeat(residual, final_mix->streams) : residual;
}

Value OuterWeights::read_for_head(Pass& pass, const Value& residual) const {
  pass.keep_only_residual();
  const Value input = final_mix ? final_mix->read(pass, residual).input : residual;
  pass.begin_part("head");
  return input;
}

}  // namespace shardlm
