#include "model/layers/streams.h"

namespace shardlm {

StreamMixWeights::Mix StreamMixWeights::read(Pass& pass, const Value& residual) const {
  pass.begin_part("streams");
  const float mean = 1.0F / static_cast<float>(streams);
  const Value normalized = pass.normalize(residual, norm, streams);
  const auto activated_mean = [&](const Projection& projection, Activation activation) {
    return pass.activate(pass.scale(pass.linear(normalized, projection, {}), mean), activation);
  };
  const Value gates = pass.activate(pass.linear(activated_mean(down, Activation::silu), up, {}),
                                    Activation::sigmoid);
  const Value start = pass.zeros(residual, residual.tensor.columns / streams);
  return {pass.add_product({start}, {gates, streams}, {normalized, streams}, mean),
          shares ? activated_mean(*shares, Activation::sigmoid) : Value{}};
}

Value StreamMixWeights::add(Pass& pass, const Value& residual, const Value& output,
                            const Mix& mix) const {
  pass.begin_part("streams");
  return pass.add_product({residual, streams}, {mix.shares, streams}, {output}, 2);
}

StreamMixWeights StreamMixSpec::arrange(const Arranger& arranger) const {
  StreamMixWeights weights{streams, arranger.norm(norm), arranger.whole(down), arranger.whole(up)};
  if (shares) weights.shares = arranger.whole(*shares);
  return weights;
}

}  // namespace shardlm
