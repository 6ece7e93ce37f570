#include "train/sharding/strategy.h"

#include <exception>
#include <functional>
#include <numeric>
#include <utility>

#include "comm/exchange.h"
#include "comm/memory_limits.h"
#include "train/training_memory.h"

namespace shardlm {
namespace {

class ShardingStrategy final : public Strategy {
 public:
  ShardingStrategy(TrainSettings settings, Communicator& communicator, Device& device,
                   std::vector<double> shares)
      : settings_(std::move(settings)),
        communicator_(communicator),
        device_(device),
        partition_{communicator.rank(), std::move(shares)} {}

  void init() override {
    // Within a host, a CPU's collectives are copies that need the same cores as compute does.
    const bool is_local = device_.is_host() && is_on_one_host(communicator_);
    const bool overlap = world_size() > 1 && settings_.execution.overlap.value_or(!is_local);
    settings_.execution.overlap = overlap;
    queue_ = device_.create_queue();
    stream_ = open_comm_stream(communicator_, device_, *queue_, overlap);
  }

  void clean_up() override {
    barrier();
    stream_.reset();
    queue_.reset();
  }

  int rank() const override { return communicator_.rank(); }
  int world_size() const override { return communicator_.size(); }
  int local_rank() const override { return local_rank_of(communicator_); }

  std::unique_ptr<ShardedModel> wrap_model(const ModelSpec& spec, const FlatLayout& layout,
                                           int64_t longest_example, bool has_pairs) override {
    // All ranks must deal batches by the same limits.
    const std::vector<double>& shares = partition_.shares;
    const double largest_part =
        std::ranges::max(shares) / std::reduce(shares.begin(), shares.end());
    const TapePlan plan = plan_tape(spec, layout, settings_, largest_part, longest_example,
                                    device_.is_host(), has_pairs);
    limits_ = plan.limits;
    const TrainingDemand demand{
        layout, settings_,         plan,
        shares, device_.is_host(), /*keeps_start=*/has_pairs && settings_.lora};
    check_memory_limits(idle_communicator(), device_,
                        std::bind_front(check_training_fits, std::cref(demand)));
    return std::make_unique<ShardedModel>(device_, *queue_, *stream_, spec, layout,
                                          shard_settings(demand, rank()), plan);
  }

  MeasuredInputs calibrate(const ModelSpec& spec, const ParameterSource& base,
                           const OnProgress& on_progress) override {
    if (!settings_.base_format) return {};
    return calibrate_base(idle_communicator(), device_, *queue_, partition_, spec,
                          *settings_.base_format, base, on_progress);
  }

  std::unique_ptr<Optimizer> wrap_optimizer(ShardedModel& model) override {
    return std::make_unique<Optimizer>(device_, *queue_, model.parameters(), settings_.optimizer);
  }

  std::vector<MicroBatch> shard_data(std::span<const Example> batch) const override {
    return deal_batch(batch, partition_.shares, rank(), limits_);
  }

  void barrier() override {
    queue_->sync();
    idle_communicator().barrier();
  }

  std::vector<std::byte> gather(std::span<const std::byte> own) override {
    std::vector<std::byte> joined;
    for (const std::vector<std::byte>& part : all_gather_bytes(idle_communicator(), own)) {
      joined.insert(joined.end(), part.begin(), part.end());
    }
    return joined;
  }

  void broadcast(std::span<std::byte> bytes) override {
    idle_communicator().broadcast_when_ready(bytes, 0);
  }

  void agree(const std::function<void()>& work) override {
    shardlm::agree(idle_communicator(), work);
  }

  Queue& queue() override { return *queue_; }
  double communication_seconds() const override { return stream_->seconds_lost(); }

 private:
  Communicator& idle_communicator() {
    stream_->drain();
    return communicator_;
  }

  TrainSettings settings_;
  Communicator& communicator_;
  Device& device_;
  Partition partition_;
  MicroBatchLimits limits_;
  std::unique_ptr<Queue> queue_;
  std::unique_ptr<CommStream> stream_;
};

}  // namespace

std::unique_ptr<Strategy> make_strategy(const TrainSettings& settings, Communicator& communicator,
                                        Device& device, std::vector<double> shares) {
  return std::make_unique<ShardingStrategy>(settings, communicator, device, std::move(shares));
}

void on_main_worker(Strategy& strategy, const std::function<void()>& work) {
  std::exception_ptr error;
  try {
    if (strategy.is_main_worker()) work();
  } catch (...) {
    error = std::current_exception();
  }
  strategy.broadcast({});
  strategy.agree([&] {
    if (error) std::rethrow_exception(error);
  });
}

}  // namespace shardlm
