// Takes one micro-batch through the decoder and back, a block at a time.
#pragma once

#include "model/tape/tape.h"
#include "model/weights/weights.h"

namespace shardlm {

// Units are numbered as in FlatLayout: the layers, then the outer weights.
class TrainableWeights : public WeightStore {
 public:
  // Says in which direction the layers will be asked for, so that the next can be fetched early.
  virtual void set_backward(bool is_backward) = 0;

  virtual Gradients open_gradients(int64_t unit) = 0;
  virtual void close_gradients(int64_t unit) = 0;
};

// Up to the last block's residual, and keeps nothing for gradients.
Value run_blocks(TrainableWeights& weights, int64_t layers, Tape& tape);

// Leaves only the losses on the tape.
void run_forward(TrainableWeights& weights, int64_t layers, Tape& tape);

void run_forward_and_backward(
    TrainableWeights& weights, int64_t layers, Tape& tape, bool recompute,
    const std::function<void()>& after_blocks = [] {});

}  // namespace shardlm
