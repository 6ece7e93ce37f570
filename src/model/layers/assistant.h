// Gemma 4's drafter: a few narrow blocks that attend to the model's own keys and values, and so
// never read a prompt. From a token and the hidden state before it, it guesses the next of each.
#pragma once

#include "model/layers/block.h"

namespace shardlm {

struct AssistantWeights {
  // Its blocks count as those after the model's last.
  int64_t first_layer = 0;
  Projection join;
  std::vector<LayerWeights> blocks;
  Norm final_norm;
  Projection to_hidden;
  Projection head;

  void forward(ForwardOnlyPass& pass, const Value& embedded) const {
    pass.keep_only_residual();
    pass.begin_part("assistant");
    Value residual = pass.join_hidden(embedded, {}, {}, join);
    pass.all_gather(residual, join.outputs);
    int64_t layer = first_layer;
    for (const LayerWeights& block : blocks) {
      residual = block.forward(pass, layer++, residual);
    }
    pass.begin_part("assistant");
    const Value hidden = pass.linear(residual, to_hidden, {final_norm});
    pass.all_gather(hidden, to_hidden.outputs);
    pass.predict_draft(residual, final_norm, head, hidden);
  }
};

struct AssistantSpec {
  ProjectionSpec join;
  std::vector<LayerSpec> blocks;
  NormSpec final_norm;
  ProjectionSpec to_hidden;
  ParameterId head = 0;

  AssistantWeights arrange(const Arranger& arranger, int64_t first_layer) const {
    AssistantWeights weights{first_layer,
                             arranger.cut({join}),
                             {},
                             arranger.norm(final_norm),
                             arranger.cut({to_hidden}),
                             arranger.table(head)};
    for (const LayerSpec& block : blocks) {
      weights.blocks.push_back(block.arrange(arranger));
    }
    return weights;
  }
};

}  // namespace shardlm
