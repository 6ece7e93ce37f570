// A dense MLP beside a mixture of experts. Each has norms of its own, and the branch's output norm
// is over their sum.
#pragma once

#include "model/layers/experts.h"

namespace shardlm {

struct MlpAndExpertsWeights {
  DenseMlpWeights dense;
  Norm dense_output_norm;
  Norm experts_norm;
  ExpertsWeights experts;
  Norm experts_output_norm;

  const Split& hidden() const { return experts.hidden(); }

  Value forward(Pass& pass, const Branch& branch) const {
    const auto apart = [&](const auto& part, const Norm& input_norm, const Norm& output_norm) {
      const Value start = pass.zeros(branch.input, branch.input.tensor.columns);
      return part.forward(pass, {branch.layer, branch.input, start, input_norm, output_norm});
    };
    const Value sum = apart(dense, branch.input_norm, dense_output_norm);
    const Value routed = apart(experts, experts_norm, {});
    return pass.add_normalized(
        branch.residual, pass.add_normalized(sum, routed, experts_output_norm), branch.output_norm);
  }
};

struct MlpAndExpertsSpec {
  DenseMlpSpec dense;
  NormSpec dense_output_norm;
  NormSpec experts_norm;
  ExpertsSpec experts;
  NormSpec experts_output_norm;

  LayerTraits traits() const { return experts.traits(); }
  std::string describe() const { return dense.describe() + " " + experts.describe(); }

  MlpAndExpertsWeights arrange(const Arranger& arranger) const {
    return {dense.arrange(arranger), arranger.norm(dense_output_norm), arranger.norm(experts_norm),
            experts.arrange(arranger), arranger.norm(experts_output_norm)};
  }
};

}  // namespace shardlm
