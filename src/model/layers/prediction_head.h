// A multi-token prediction (MTP) head: one more block, which guesses the token after next from a
// token's last hidden state and the next token. It shares the model's embedding and head, and only
// drafts.
#pragma once

#include "model/layers/block.h"

namespace shardlm {

struct PredictionHeadWeights {
  // Its block counts as the one after the model's last.
  int64_t layer = 0;
  Norm embedding_norm;
  Norm hidden_norm;
  Projection join;
  LayerWeights block;
  Norm final_norm;

  // From the next tokens' embeddings to the residual that final_norm and the model's head read.
  Value forward(ForwardOnlyPass& pass, const Value& embedded) const {
    pass.keep_only_residual();
    pass.begin_part("prediction head");
    const Value residual = pass.join_hidden(embedded, embedding_norm, hidden_norm, join);
    pass.all_gather(residual, join.outputs);
    return block.forward(pass, layer, residual);
  }
};

struct PredictionHeadSpec {
  NormSpec embedding_norm;
  NormSpec hidden_norm;
  ProjectionSpec join;
  // Its mixer is attention with no window.
  LayerSpec block;
  NormSpec final_norm;

  PredictionHeadWeights arrange(const Arranger& arranger, int64_t layer) const {
    return {layer,
            arranger.norm(embedding_norm),
            arranger.norm(hidden_norm),
            arranger.cut({join}),
            block.arrange(arranger),
            arranger.norm(final_norm)};
  }
};

}  // namespace shardlm
