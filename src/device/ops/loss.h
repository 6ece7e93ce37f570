// The loss, with its gradient.
#pragma once

#include "device/tensor.h"

namespace shardlm {

// losses[r] = -log softmax(logits[r])[targets[r]], not finite if a logit is NaN or +infinity.
// gradient[r] = scale * (softmax(logits[r]) - onehot(targets[r]))
struct CrossEntropy {
  static constexpr const char* name = "cross-entropy";
  Tensor logits;
  Tensor targets;  // i32 [1, rows]
  float scale = 1;
  Tensor losses;    // [1, rows]
  Tensor gradient;  // narrow and apart from the logits, or none
};

}  // namespace shardlm
