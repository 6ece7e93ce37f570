#include "train/sharding/sharded_model.h"

#include <utility>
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
      start_views_(shards.keeps_start
                       ? std::make_shared<ModelViews>(
                             layout.view(parameters_.layout().weight_addresses(&FlatBuffer::start)))
                       : views_),
      tape_memory_(device.allocate(plan.bytes, MemoryUse::dense)),
      arena_(tape_memory_.get(), plan_.bytes) {}

void ShardedModel::load_quantized(const ParameterSource& base, const MeasuredInputs& measured,
                                  const OnProgress& on_progress) {
  TaskProgress progress(on_progress, "Packing weights", layers() + 1);
  for (int64_t unit = 0; unit <= layers(); ++unit) {
    shardlm::load_quantized(queue_, parameters_.layout().units[unit].quantized,
                            views_->quantized[unit], spec_, base, measured);
    if (!views_->quantized[unit].placements.empty()) progress.reach(unit + 1);
  }
}

PassLosses ShardedModel::accumulate_gradients(const TrainingTokens& tokens, const PassGoal& goal,
                                              Accumulation accumulation) {
  accumulation_ = accumulation;
  Tape tape = start_tape(tokens, &goal);
  run_forward_and_backward(*this, layers(), tape, plan_.recompute, [&] {
    if (goal.expert_costs) tape.set_expert_costs(goal.expert_costs(tape.expert_loads()));
  });
  return {tape.losses(), tape.token_costs()};
}

std::vector<float> ShardedModel::evaluate(const TrainingTokens& tokens) {
  Tape tape = start_tape(tokens);
  run_forward(*this, layers(), tape);
  return tape.losses();
}

std::vector<float> ShardedModel::evaluate_start(const TrainingTokens& tokens) {
  std::swap(views_, start_views_);
  std::vector<float> losses = evaluate(tokens);
  std::swap(views_, start_views_);
  return losses;
}

std::vector<int64_t> ShardedModel::count_expert_loads(const TrainingTokens& tokens) {
  Tape tape = start_tape(tokens);
  run_blocks(*this, layers(), tape);
  return tape.expert_loads();
}

Tape ShardedModel::start_tape(const TrainingTokens& tokens, const PassGoal* goal) {
  invariant(std::ssize(tokens.ids) <= plan_.limits.tokens, "a micro-batch is within its limit");
  TapeSettings settings = plan_.tape;
  if (goal != nullptr) {
    settings.loss_scale = goal->loss_scale;
    settings.weigh = goal->weigh;
  }
  arena_.rewind(0);
  return {queue_, arena_, spec_, tokens, settings};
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
