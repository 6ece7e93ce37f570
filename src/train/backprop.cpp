#include "train/backprop.h"

#include <vector>

#include "model/decoder.h"

namespace shardlm {

Value run_blocks(TrainableWeights& weights, int64_t layers, Tape& tape) {
  const Decoder decoder(weights, {0, layers});
  weights.set_backward(false);
  Value residual = decoder.embed(tape);
  for (int64_t layer = 0; layer < layers; ++layer) {
    residual = tape.keep_only_result([&] { return decoder.block(tape, layer, residual); });
  }
  return residual;
}

void run_forward(TrainableWeights& weights, int64_t layers, Tape& tape) {
  Decoder(weights, {0, layers}).head(tape, run_blocks(weights, layers, tape));
}

void run_forward_and_backward(TrainableWeights& weights, int64_t layers, Tape& tape, bool recompute,
                              const std::function<void()>& after_blocks) {
  const Decoder decoder(weights, {0, layers});
  weights.set_backward(false);
  const Tape::Mark start = tape.mark();
  std::vector<Value> inputs{decoder.embed(tape)};
  std::vector<Tape::Mark> marks;
  for (int64_t layer = 0; layer < layers; ++layer) {
    marks.push_back(tape.mark());
    const auto block = [&] { return decoder.block(tape, layer, inputs.back()); };
    inputs.push_back(recompute ? tape.keep_only_result(block) : block());
  }
  after_blocks();

  const Tape::Mark head = tape.mark();
  const Gradients outer_gradients = weights.open_gradients(layers);
  decoder.head(tape, inputs.back());
  tape.unwind(head, outer_gradients);

  weights.set_backward(true);
  for (int64_t layer = layers - 1; layer >= 0; --layer) {
    const auto layer_weights = weights.layer(layer);
    if (recompute) decoder.block(tape, layer, inputs[layer]);
    tape.unwind(marks[layer], weights.open_gradients(layer));
    weights.close_gradients(layer);
  }
  tape.unwind(start, outer_gradients);
  weights.close_gradients(layers);
}

}  // namespace shardlm
