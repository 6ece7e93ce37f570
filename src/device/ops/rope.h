// Rotary position embeddings.
#pragma once

#include "device/tensor.h"

namespace shardlm {

// With angle = f32(positions[t]) * frequencies[i], rounded to f32:
// output[t] = scale * (cos(angle) for each i, then sin(angle) for each i).
struct RopeAngles {
  static constexpr const char* name = "rope angles";
  Tensor positions;    // i32 [1, tokens]
  Tensor frequencies;  // [1, pairs]
  float scale = 1;
  Tensor output;  // [tokens, 2 * pairs]
};

// Turns each head in place, as Attention does. Its gradient is the same kernel with `reverse`,
// which negates the sines.
struct Rotate {
  static constexpr const char* name = "rotate";
  Tensor heads;  // narrow [tokens, heads * head_dim]
  int64_t head_dim = 0;
  Tensor rotation;  // RopeAngles' output
  bool reverse = false;
};

}  // namespace shardlm
