// How well a model predicts a text.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "infer/tp_decoder.h"

namespace shardlm {

struct TextScore {
  int64_t targets = 0;
  double loss_sum = 0;
};

// Reads the ids in separate windows of `window` tokens, and scores all but each one's first. Rank 0
// calls it while the others run the decoder's steps. The decoder's cache must hold a window.
TextScore score_text(TpDecoder& decoder, std::span<const int32_t> ids, int64_t window,
                     const std::function<void(const TextScore&)>& on_window);

}  // namespace shardlm
