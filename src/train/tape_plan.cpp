// The memory is measured by rehearsing the largest micro-batch on a queue that runs nothing.
#include "train/tape_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/idle_queue.h"
#include "train/backprop.h"

namespace shardlm {
namespace {

class ShapesOnly final : public TrainableWeights {
 public:
  explicit ShapesOnly(const FlatLayout& layout)
      : views_(std::make_shared<ModelViews>(
            layout.view(std::vector<Unit<std::byte*>>(layout.units().size())))) {}

  std::shared_ptr<const OuterWeights> outer() override { return {views_, &views_->outer}; }
  std::shared_ptr<const LayerWeights> layer(int64_t index) override {
    return {views_, &views_->layers.at(index)};
  }
  void set_backward(bool /*is_backward*/) override {}
  Gradients open_gradients(int64_t /*unit*/) override { return {}; }
  void close_gradients(int64_t /*unit*/) override {}

 private:
  std::shared_ptr<const ModelViews> views_;
};

MicroBatchLimits limits_for(const TrainSettings& settings, double part_of_batch,
                            int64_t longest_example, bool on_host) {
  const int64_t batch_size = settings.batches.batch_size;
  const int64_t examples = std::max<int64_t>(
      1, std::llround(std::ceil((static_cast<double>(batch_size) * part_of_batch) - 1e-6)));
  if (const auto size = settings.execution.micro_batch_size) {
    return {*size, std::min(*size, examples) * longest_example};
  }
  // More tokens than these make the products no faster.
  const int64_t enough_tokens = on_host ? 1024 : 8192;
  return {batch_size, std::clamp(enough_tokens, longest_example, examples * longest_example)};
}

// Each chunk of logits costs a pass over the head and its gradient.
int64_t logit_rows(int64_t vocabulary, bool on_host) {
  if (!on_host) return 4096;
  constexpr int64_t most_logits = 25 * mebibyte;
  return std::clamp<int64_t>(most_logits / vocabulary, 192, 512);
}

}  // namespace

TapePlan plan_tape(const ModelSpec& spec, const FlatLayout& layout, const TrainSettings& settings,
                   double part_of_batch, int64_t longest_example, bool on_host, bool has_pairs) {
  TapePlan plan{.limits = limits_for(settings, part_of_batch, longest_example, on_host),
                .tape = {.dtype = activation_dtype(settings.precision),
                         .logit_rows = logit_rows(spec.vocabulary, on_host)},
                .recompute = settings.execution.recompute};

  const std::vector<int32_t> zeros(plan.limits.tokens);
  // As many sequences as there can be.
  std::vector<int32_t> bounds(zeros.size() + 1);
  std::iota(bounds.begin(), bounds.end(), 0);
  const TrainingTokens tokens{zeros,  zeros,
                              bounds, {bounds.begin(), bounds.end() - 1},
                              zeros,  has_pairs ? zeros : std::vector<int32_t>()};
  TapeSettings training = plan.tape;
  training.loss_scale = 1;
  IdleQueue queue;
  Arena counter(nullptr);
  ShapesOnly weights(layout);
  Tape tape(queue, counter, spec, tokens, training);
  run_forward_and_backward(weights, std::ssize(spec.layers), tape, plan.recompute);
  run_forward(weights, std::ssize(spec.layers), tape);
  plan.bytes = counter.peak_bytes();
  return plan;
}

}  // namespace shardlm
