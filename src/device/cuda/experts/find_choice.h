// The way from a token back to its choices, which are listed by expert.
#pragma once

#include "device/cuda/common.h"
#include "device/ops/experts.h"

namespace shardlm::gpu {

// An expert's tokens are in order, so they can be searched. -1 if the token did not choose it.
GPU_FUNCTION int find_choice(const Choices& choices, int token, int expert) {
  const int32_t* tokens = row_of<int32_t>(choices.tokens, 0);
  int low = row_of<int32_t>(choices.bounds, 0)[expert];
  int high = row_of<int32_t>(choices.bounds, 0)[expert + 1];
  while (low < high) {
    const int middle = (low + high) / 2;
    if (tokens[middle] == token) return middle;
    if (tokens[middle] < token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return -1;
}

}  // namespace shardlm::gpu
