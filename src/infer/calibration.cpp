#include "infer/calibration.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "comm/exchange.h"
#include "device/idle_queue.h"
#include "infer/sample/logit_summary.h"
#include "infer/schedule/scheduler.h"
#include "infer/step/model_shard.h"
#include "model/parameters/random_bits.h"

namespace shardlm {
namespace {

// Eight times as much text was measured to gain little.
constexpr int64_t sample_sequences = 4;
constexpr int64_t sample_tokens = 24;
constexpr StepLimits sample_limits{.tokens = sample_sequences, .sequences = sample_sequences};
constexpr DType sample_kv_dtype = DType::i8;
constexpr int64_t sampled_candidates = 40;
// Vocabularies have their common tokens first.
constexpr int64_t common_ids = 5000;

// Runs a step on another queue, and notes the inputs of the matrices that have column scales. It
// leaves out any adapter, so that a base model's weights are the same with and without one.
class MeasuringQueue final : public IdleQueue {
 public:
  MeasuringQueue(Queue& inner, const WeightLayout& layout) : inner_(inner) {
    for (const PlacedRows& placed : layout.placements) {
      if (placed.part != ParameterPart::adapter_b && placed.part != ParameterPart::lookup_b)
        continue;
      adapter_outputs_.insert(std::get<MatrixRows>(placed.target).matrix.data);
    }
  }

  InputSizes take_sizes() { return std::move(sizes_); }

  void upload(const Tensor& host, const Tensor& target) override { inner_.upload(host, target); }
  void download(const Tensor& source, const Tensor& host) override {
    inner_.download(source, host);
  }
  void sync() override { inner_.sync(); }

  void run(const Kernel& kernel) override {
    const auto* linear = std::get_if<Linear>(&kernel);
    const auto* experts = std::get_if<ExpertsDown>(&kernel);
    if (linear != nullptr && is_adapters(linear->weights)) return;
    if (experts != nullptr && is_adapters(experts->weights.front())) return;
    if (linear != nullptr && linear->weights.column_scales != nullptr) measure(*linear);
    inner_.run(kernel);
  }

 private:
  bool is_adapters(const Matrix& matrix) const { return adapter_outputs_.contains(matrix.data); }

  void measure(const Linear& kernel) {
    const Tensor& input = kernel.input;
    values_.resize(input.rows * input.columns);
    const Tensor plain = Tensor::dense(values_.data(), DType::f32, input.rows, input.columns);
    if (kernel.norm.kind == NormKind::none) {
      inner_.run(Convert{.input = input, .output = plain});
    } else {
      inner_.run(Normalize{input, kernel.norm, plain});
    }
    inner_.sync();
    std::vector<float>& sums = sizes_[kernel.weights.column_scales];
    sums.resize(input.columns);
    for (int64_t token = 0; token < input.rows; ++token) {
      add_square_shares({plain.row<float>(token), sums.size()}, sums);
    }
  }

  Queue& inner_;
  std::set<const std::byte*> adapter_outputs_;
  InputSizes sizes_;
  std::vector<float> values_;
};

CacheSize calibration_cache(const ModelSpec& spec) {
  const KvDemand demand{.least_tokens = sample_sequences * page_tokens,
                        .least_sequences = sample_sequences};
  return cache_range(cache_shape_of(spec), demand, sample_limits).least;
}

// By their probabilities. Logits that are not finite give some valid id too.
int32_t draw_token(const std::vector<Candidate>& candidates, uint64_t bits) {
  std::vector<double> ends;
  for (const Candidate& candidate : candidates) {
    const double weight = std::exp(double{candidate.score} - candidates.front().score);
    ends.push_back((ends.empty() ? 0 : ends.back()) + weight);
  }
  if (ends.empty() || !std::isfinite(ends.back())) return 0;
  const double point = static_cast<double>(bits >> 11) * 0x1p-53 * ends.back();
  return candidates[std::ranges::lower_bound(ends, point) - ends.begin()].id;
}

// Takes a step through the stages one by one, and leaves its logits with the first.
void run_through_stages(const RankPlace& place, const StepPlan& plan, ModelShard& shard) {
  const auto stages = static_cast<int>(place.partition.stage_shares.size());
  const Split members = ranks_by_stage(place.job.size(), stages);
  std::vector<float> residual;
  for (int stage = 0; stage < stages; ++stage) {
    if (stage == place.partition.stage) shard.run_layers(plan, residual);
    broadcast_sequence(place.job, residual, static_cast<int>(members.share(stage).begin));
  }
  if (place.partition.stage == 0) shard.run_head(plan, residual);
}

}  // namespace

int64_t calibration_bytes(const ModelSpec& spec, WeightLayout weights) {
  weights.kv_dtype = sample_kv_dtype;
  return lay_out_kv_cache(weights, calibration_cache(spec)).bytes;
}

InputSizes measure_inputs(const RankPlace& place, ModelSpec spec, WeightFormat format,
                          std::byte* weights, const OnProgress& on_progress) {
  // Neither the cache's type nor the way of drafting may change the weights.
  spec.kv_dtype = sample_kv_dtype;
  spec.drop_drafter();
  // Its text is sampled from logits.
  spec.embeds = false;
  const CacheSize cache = calibration_cache(spec);
  WeightLayout layout = lay_out_weights(spec, format, place.partition, weights);
  MeasuringQueue queue(place.queue, layout);
  ModelShard shard(place.device, queue, place.link, spec, ResidentWeights(std::move(layout)),
                   {.partition = place.partition,
                    .limits = sample_limits,
                    .cache = cache,
                    .context = page_tokens,
                    .rounds_gathered_inputs = false});
  LogitSummary summary(place.device, queue, place.stage, shard.logits(), shard.logit_columns());

  // Every rank plans the same steps.
  Scheduler scheduler(sample_limits, {cache_shape_of(spec), cache, {}});
  const auto common_token = [&](int64_t sequence) {
    return static_cast<int32_t>(random_bits(0, sequence) % std::min(common_ids, spec.vocabulary));
  };
  // Some models need a BOS, and a config may name one that plain text never has.
  const auto has_bos = [&](int64_t sequence) { return spec.bos_id && sequence % 2 == 0; };
  for (int64_t sequence = 0; sequence < sample_sequences; ++sequence) {
    scheduler.add(std::array{has_bos(sequence) ? spec.bos_id.value_or(0) : common_token(sequence)});
  }
  // Not the context, which the user may have shortened.
  const int64_t positions =
      spec.position_embedding ? spec.parameters.at(*spec.position_embedding).rows : sample_tokens;
  const int64_t steps = std::min(sample_tokens, positions);
  TaskProgress progress(on_progress, "Calibrating", steps);
  for (int64_t position = 1; position <= steps; ++position) {
    StepPlan plan;
    std::vector<Prediction> predicted;
    scheduler.plan_step(plan, predicted);
    run_through_stages(place, plan, shard);

    std::vector<int32_t> tokens(predicted.size(), LogitSummary::nothing);
    if (place.partition.stage == 0)
      summary.make(std::min(sampled_candidates, spec.vocabulary), tokens);
    for (int64_t row = 0; row < std::ssize(tokens) && place.job.rank() == 0; ++row) {
      // After a BOS, each text gets an opening of its own.
      tokens[row] = position == 1 && has_bos(row)
                        ? common_token(row)
                        : draw_token(summary.best(row), random_bits(position, row));
    }
    broadcast_sequence(place.job, tokens, 0);
    for (size_t row = 0; row < tokens.size(); ++row) {
      scheduler.append(predicted[row].sequence, tokens[row]);
    }
    progress.add(1);
  }
  return queue.take_sizes();
}

}  // namespace shardlm
