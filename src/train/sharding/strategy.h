// How a training job is spread over ranks. The trainer knows no more than this, so strategies are
// interchangeable. Unless stated, every rank makes each call.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "train/optimizer.h"
#include "train/sharding/sharded_model.h"

namespace shardlm {

class Strategy {
 public:
  virtual ~Strategy() = default;

  // Comes before all else, and clean_up() after. What the strategy wrapped must be gone by then.
  virtual void init() = 0;
  virtual void clean_up() = 0;

  virtual int rank() const = 0;
  // Among the ranks of this host.
  virtual int local_rank() const = 0;
  virtual int world_size() const = 0;
  bool is_main_worker() const { return rank() == 0; }

  // Throws InputError on every rank if the run will not fit in memory. The parameters are not yet
  // loaded, and `spec` must outlive the model.
  virtual std::unique_ptr<ShardedModel> wrap_model(const ModelSpec& spec, const FlatLayout& layout,
                                                   int64_t longest_example, bool has_pairs) = 0;
  // Of the settings' quantized base, if it has one.
  virtual MeasuredInputs calibrate(const ModelSpec& spec, const ParameterSource& base,
                                   const OnProgress& on_progress) = 0;
  virtual std::unique_ptr<Optimizer> wrap_optimizer(ShardedModel& model) = 0;
  // This rank's part of a batch, in micro-batches that the wrapped model can take.
  virtual std::vector<MicroBatch> shard_data(std::span<const Example> batch) const = 0;

  // Also waits for the device.
  virtual void barrier() = 0;
  // All ranks' bytes, end to end in rank order.
  virtual std::vector<std::byte> gather(std::span<const std::byte> own) = 0;
  // From the main worker, for whom the others wait as long as it takes.
  virtual void broadcast(std::span<std::byte> bytes) = 0;
  // Runs `work`, which calls no collective. If it throws on any rank, all throw.
  virtual void agree(const std::function<void()>& work) = 0;

  virtual Queue& queue() = 0;
  // For how long communication has held up this rank's compute. Call it after a barrier.
  virtual double communication_seconds() const = 0;
};

// `shares` has each rank's part of the data and of the shards.
std::unique_ptr<Strategy> make_strategy(const TrainSettings& settings, Communicator& communicator,
                                        Device& device, std::vector<double> shares);

template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::vector<Value> gather_values(Strategy& strategy, std::span<const Value> own) {
  const std::vector<std::byte> bytes = strategy.gather(std::as_bytes(own));
  std::vector<Value> values(bytes.size() / sizeof(Value));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

// In rank order, so every rank gets the same bits.
template <class Sum>
Sum sum_over_ranks(Strategy& strategy, const Sum& own) {
  Sum sum{};
  for (const Sum& term : gather_values<Sum>(strategy, {&own, 1})) {
    sum += term;
  }
  return sum;
}

// Runs `work` on the main worker, for as long as it takes. If it throws, all ranks do.
void on_main_worker(Strategy& strategy, const std::function<void()>& work);

}  // namespace shardlm
