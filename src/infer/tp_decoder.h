// A model spread over a job's ranks. Rank 0 holds the sequences and plans each step; every rank
// runs it on its own rows of its stage's layers. A step goes from stage to stage and back to the
// first, which has the head, and as many steps can be under way as there are stages.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/progress.h"
#include "base/stopwatch.h"
#include "infer/memory_plan.h"
#include "infer/sample/logit_summary.h"
#include "infer/schedule/scheduler.h"
#include "infer/step/model_shard.h"
#include "infer/step/step_message.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

class WeightCache;

// A GPU needs longer chunks than a CPU to keep busy.
StepLimits default_step_limits(bool on_host);

struct DecoderSettings {
  WeightFormat format = WeightFormat::f32;
  // Each rank's part of the work.
  std::vector<double> shares{1.0};
  StepLimits limits;
  KvDemand kv;
  // In place of the model's own, which is no shorter.
  std::optional<int64_t> max_context;
  // Consecutive ranks form this many groups, each with a range of the layers.
  int stages = 1;
  // Only for CPUs.
  std::shared_ptr<const WeightCache> weight_cache;
  // What rank 0 sets aside for a draft model.
  RankMemory reserved;
  // One to use in place of its own, so that two decoders do not both have threads.
  Queue* queue = nullptr;

  Partition partition(int rank) const { return partition_of(rank, shares, stages); }
  CacheRange cache_range(const ModelSpec& spec) const {
    return shardlm::cache_range(cache_shape_of(spec), kv, limits);
  }
};

struct StepRecord {
  std::vector<Run> runs;
  // Whose each run is.
  std::vector<SequenceId> sequences;
  int64_t tokens = 0;
  // As in StepPlan.
  std::vector<int32_t> predicting;
  bool reads_prompt = false;
  Stopwatch since_start;
};

class TpDecoder {
 public:
  // Collective. Throws InputError on every rank, before loading, if the model will not fit or the
  // device cannot run it, or if the ranks were given different models or settings.
  TpDecoder(Device& device, Communicator& communicator, ModelSpec spec,
            const ParameterSource& parameters, const DecoderSettings& settings,
            const OnProgress& on_progress = {});
  TpDecoder(const TpDecoder&) = delete;
  TpDecoder& operator=(const TpDecoder&) = delete;

  // On rank 0, starts a step over the sequences' unread tokens, or ends one that is under way, or
  // both. The other ranks do their part of whatever it asks next. Returns false, on every rank, if
  // nothing was left to do. So `while (step())` is all that the others need.
  bool step();

  // The phases of generation. Collective, and each leaves no step under way.
  void reset_generate_progress();
  void forward_context();
  void forward_generate();

  // Collective. Runs `work` on rank 0, while the others do their part of what it asks.
  void lead(const std::function<void()>& work);

  // Collective. Waits until every rank has finished its work.
  void sync();

  // These are for rank 0, while the others are in one of the calls above.

  // Ends the steps under way, and forgets all predictions.
  void abandon_steps();
  // Ends the oldest step under way, and starts none. Returns false if there is none.
  bool end_step();
  // Hands over the predictions made since the last call. Each one's index is its row of logits,
  // until the next step.
  std::span<const Prediction> take_predictions();
  // The step that ended last, if one has since the last call.
  std::optional<StepRecord> take_ended_step() { return std::exchange(ended_, std::nullopt); }
  // Its logits go to the first rows, so the predictions must have been taken.
  void run_prediction_head(const StepPlan& plan);
  const LogitSummary& summarize_logits(int64_t count, std::span<const int32_t> requested_ids);
  // On the device. With several ranks, a row is whole only once a summary has asked for that.
  Tensor logits(Range rows) const { return shard_.logits().slice_rows(rows); }
  // In their place, if the model embeds.
  Tensor hidden_states(Range rows) const { return shard_.hidden_states().slice_rows(rows); }
  // A piece of the cache, in a form that does not depend on the cut. Only on CPUs, and with no step
  // under way.
  int64_t piece_bytes(PieceKind kind) { return transfer().whole_bytes(kind); }
  void copy_piece(PieceCopy copy, std::span<std::byte> whole);

  // The model's context, or less if memory is short.
  int64_t context() const;

  const ModelSpec& spec() const { return spec_; }
  const DecoderSettings& settings() const { return settings_; }
  CacheShape cache_shape() const { return cache_shape_; }
  CacheSize cache_size() const { return cache_size_; }
  StepLimits limits() const { return settings_.limits; }
  Scheduler& scheduler() { return scheduler_; }
  Device& device() const { return device_; }
  Queue& queue() const { return *queue_; }
  Communicator& communicator() const { return communicator_; }

  // This rank's so far. Of what GPUs exchange among themselves, only the time counts.
  Traffic traffic() const;

 private:
  Communicator& stage() const { return own_stage_ ? *own_stage_ : communicator_; }
  // Of the stage that is `offset` after this rank's, in a ring.
  int first_rank_of_stage(int offset) const;

  // These two return false if there was nothing to do.
  bool advance(int64_t depth);
  bool follow();
  void advance_to_end(int64_t depth);
  void release();
  // To every other rank, with no step under way.
  void announce();
  PieceTransfer& transfer();
  void start_step();
  void end_oldest_step();
  void take_back_step();
  void run_head();
  void record_end();
  void carry_out(StepMessage& message);

  Device& device_;
  Communicator& communicator_;
  ModelSpec spec_;
  DecoderSettings settings_;
  Partition partition_;
  Split stage_ranks_;
  // Only with several stages.
  std::unique_ptr<Communicator> own_stage_;
  // On a GPU these take memory, so they come before the budget is read.
  std::unique_ptr<Queue> own_queue_;
  Queue* queue_;
  std::unique_ptr<TensorLink> link_;
  CacheShape cache_shape_;
  CacheSize cache_size_;
  ModelShard shard_;
  LogitSummary summary_;
  Scheduler scheduler_;
  // Made at its first use.
  std::optional<PieceTransfer> transfer_;
  StepBroadcast broadcast_;
  StepMessage message_;
  StepMessage returned_;
  std::deque<StepRecord> under_way_;
  std::optional<StepRecord> ended_;
  // In order of their rows of logits, of which the first `filled_rows_` are there.
  std::vector<Prediction> predicted_;
  int64_t filled_rows_ = 0;
  std::vector<Prediction> handed_over_;
};

}  // namespace shardlm
