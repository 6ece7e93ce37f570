#include "train/sharding/sharded_model.h"

#include <numeric>
#include <vector>

#include "base/error.h"

namespace shardlm {

ShardedModel::ShardedModel(Device& device, Queue& queue, CommStream& stream, const ModelSpec& spec,
                           const FlatLayout& layout, const ShardSettings& shards,
                           const TapePlan& plan)
    : queue_(queue),
      spec_(spec),
      plan_(plan),
      parameters_(device, queue, stream, layout.units(), shards),
      views_(std::make_shared<ModelViews>(layout.view(parameters_.layout().weight_addresses()))),
      tape_memory_(device.allocate(plan.bytes, MemoryUse::dense)) {}

double ShardedModel::accumulate_gradients(const TrainingTokens& tokens, float loss_scale,
                                          Accumulation accumulation) {
  accumulation_ = accumulation;
  return run(tokens, loss_scale);
}

double ShardedModel::evaluate(const TrainingTokens& tokens) {
  return run(tokens, std::nullopt);
}

double ShardedModel::run(const TrainingTokens& tokens, std::optional<float> loss_scale) {
  invariant(std::ssize(tokens.ids) <= plan_.limits.tokens, "a micro-batch is within its limit");
  TapeSettings settings = plan_.tape;
  settings.loss_scale = loss_scale;
  Arena memory(tape_memory_.get());
  Tape tape(queue_, memory, spec_, tokens, settings);
  if (loss_scale) {
    run_forward_and_backward(*this, layers(), tape, plan_.recompute);
  } else {
    run_forward(*this, layers(), tape);
  }

  std::vector<float> losses(tokens.targets.size());
  if (!losses.empty()) {
    queue_.download(tape.losses(), Tensor::dense(losses.data(), DType::f32, 1, std::ssize(losses)));
  }
  queue_.sync();
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

std::shared_ptr<const OuterWeights> ShardedModel::outer() {
  parameters_.acquire(layers());
  return {views_, &views_->outer};
}

std::shared_ptr<const LayerWeights> ShardedModel::layer(int64_t index) {
  parameters_.prefetch(index);
  const int64_t next = is_backward_ ? index - 1 : index + 1;
  if (Range{0, layers()}.contains(next)) parameters_.prefetch(next);
  parameters_.acquire(index);
  return {views_, &views_->layers.at(index)};
}

Gradients ShardedModel::open_gradients(int64_t unit) {
  Gradients gradients = parameters_.open_gradients(unit, accumulation_);
  // Many steps add to the embedding's and the head's gradients.
  if (unit == layers() && !gradients.accumulate) {
    queue_.run(Clear{gradients.values});
    gradients.accumulate = true;
  }
  return gradients;
}

}  // namespace shardlm
