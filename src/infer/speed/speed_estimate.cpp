// Walks through the steps that TpDecoder would run, on the shapes that each rank would hold, and
// adds up times in place of numbers.
#include "infer/speed/speed_estimate.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "infer/tp_decoder.h"
#include "model/weights/weight_layout.h"

namespace shardlm {
namespace {

// The first stage's ranks are told of the step and of the candidates wanted, and send those back.
constexpr int small_collectives = 3;

// Some of a sequence's tokens.
struct Step {
  int64_t position = 0;
  int64_t tokens = 0;
  // Whether its last token needs logits.
  bool predicts = false;
};

// What a stage's ranks hold, or rather the one with the most of each part, as all wait for that.
struct Stage {
  int ranks = 0;
  Range layer_range;
  std::vector<LayerWeights> layers;
  MatrixShape head;
};

void keep_larger(MatrixShape& shape, const MatrixShape& other) {
  if (other.outputs > shape.outputs) shape = other;
}

void keep_larger(AttentionWeights& attention, const AttentionWeights& other) {
  if (other.qkv.matrix.shape.outputs > attention.qkv.matrix.shape.outputs) attention = other;
}

void keep_larger(DeltaNetWeights& net, const DeltaNetWeights& other) {
  if (other.inputs.matrix.shape.outputs > net.inputs.matrix.shape.outputs) net = other;
}

void keep_larger(DenseMlpWeights& mlp, const DenseMlpWeights& other) {
  keep_larger(mlp.up.matrix.shape, other.up.matrix.shape);
  keep_larger(mlp.down.matrix.shape, other.down.matrix.shape);
}

// A bank's first matrices stand for all.
void keep_larger(ExpertsWeights& mixture, const ExpertsWeights& other) {
  for (size_t bank = 0; bank < mixture.banks.size(); ++bank) {
    keep_larger(mixture.banks[bank].up[0].shape, other.banks[bank].up[0].shape);
    keep_larger(mixture.banks[bank].down[0].shape, other.banks[bank].down[0].shape);
  }
}

template <class... Kinds>
void keep_larger(std::variant<Kinds...>& part, const std::variant<Kinds...>& other) {
  std::visit([&]<class Kind>(Kind& own) { keep_larger(own, std::get<Kind>(other)); }, part);
}

std::vector<Stage> lay_out_stages(const ModelSpec& spec, WeightFormat format,
                                  const Cluster& cluster) {
  const std::vector<double> shares(cluster.hosts, 1.0);
  std::vector<Stage> stages(cluster.stages);
  for (int rank = 0; rank < cluster.hosts; ++rank) {
    const Partition partition = partition_of(rank, shares, cluster.stages);
    const WeightLayout weights = lay_out_weights(spec, format, partition);
    Stage& stage = stages[partition.stage];
    if (stage.ranks++ == 0) stage.layers = weights.layers;
    stage.layer_range = weights.layer_range;
    keep_larger(stage.head, weights.outer.head.matrix.shape);
    for (size_t layer = 0; layer < stage.layers.size(); ++layer) {
      keep_larger(stage.layers[layer].mixer, weights.layers[layer].mixer);
      keep_larger(stage.layers[layer].mlp, weights.layers[layer].mlp);
    }
  }
  return stages;
}

class Rehearsal {
 public:
  Rehearsal(const ModelSpec& spec, WeightFormat format, const Cluster& cluster)
      : spec_(spec),
        rounded_(activation_dtype(format)),
        cluster_(cluster),
        stages_(lay_out_stages(spec, format, cluster)) {}

  // A stage starts a step when it has passed on the one before, and the stage before it is done.
  double seconds_for(const std::vector<Step>& steps) const {
    std::vector<double> free_at(stages_.size());
    for (const Step& step : steps) {
      free_at[0] += (small_collectives * latency_among(stages_[0].ranks)) +
                    (2 * gather(stages_[0], step.tokens * spec_.hidden, DType::f32));
      for (size_t stage = 0; stage < stages_.size(); ++stage) {
        if (stage > 0) {
          const double start = std::max(free_at[stage - 1], free_at[stage]);
          free_at[stage - 1] = start + sending(step.tokens * spec_.hidden, DType::f32);
          free_at[stage] = free_at[stage - 1] + entering(stages_[stage], step.tokens);
        }
        free_at[stage] += layers(stages_[stage], step);
      }
    }
    const double returning =
        stages_.size() == 1 ? 0 : sending(spec_.hidden, DType::f32) + entering(stages_[0], 1);
    return free_at.back() + returning + linear(stages_[0].head, 1);
  }

 private:
  double latency_among(int hosts) const {
    return cluster_.link.latency_s * std::bit_width(static_cast<unsigned>(hosts - 1));
  }

  double sending(int64_t elements, DType dtype) const {
    return static_cast<double>(elements * size_of(dtype)) / cluster_.link.bytes_per_s;
  }

  double gather(const Stage& stage, int64_t elements, DType dtype) const {
    if (stage.ranks == 1 || elements == 0) return 0;
    return latency_among(stage.ranks) +
           (sending(elements, dtype) * (stage.ranks - 1) / stage.ranks);
  }

  // The residual reaches the stage's first rank, which broadcasts it.
  double entering(const Stage& stage, int64_t tokens) const {
    return cluster_.link.latency_s + (2 * gather(stage, tokens * spec_.hidden, DType::f32));
  }

  // The first token waits for memory, and the others for arithmetic.
  double linear(const MatrixShape& shape, int64_t tokens) const {
    if (tokens == 0 || shape.outputs == 0) return 0;
    const HostRates& rates = cluster_.rates;
    const double for_token =
        (static_cast<double>(shape.rows() * shape.columns) / rates.products_per_s) +
        (static_cast<double>(shape.columns) / rates.inputs_per_s);
    return (static_cast<double>(shape.bytes()) / rates.read_bytes_per_s) +
           (static_cast<double>(tokens - 1) * for_token);
  }

  double projection(const Stage& stage, const Projection& weights, int64_t tokens,
                    DType dtype) const {
    return linear(weights.matrix.shape, tokens) +
           gather(stage, tokens * weights.outputs.total(), dtype);
  }

  double attend(const AttentionWeights& weights, const Step& step) const {
    const AttentionSpec& spec = weights.spec;
    const int64_t middle = step.position + divide_up(step.tokens, 2);
    const int64_t seen = spec.window > 0 ? std::min(middle, spec.window) : middle;
    const auto for_head = static_cast<double>(2 * seen * spec.head_dim);
    const double bytes =
        for_head * static_cast<double>(weights.kv_heads.size() * size_of(rounded_));
    const double products =
        for_head * static_cast<double>(weights.query_heads.size() * step.tokens);
    return (bytes / cluster_.rates.read_bytes_per_s) +
           (products / cluster_.rates.attention_products_per_s);
  }

  double mixer(const Stage& stage, const AttentionWeights& attention, const Step& step) const {
    return linear(attention.qkv.matrix.shape, step.tokens) + attend(attention, step) +
           gather(stage, step.tokens * attention.outputs.total(), rounded_) +
           projection(stage, attention.output, step.tokens, DType::f32);
  }

  double mixer(const Stage& stage, const DeltaNetWeights& net, const Step& step) const {
    // A token takes four products in f32 with each element of the state, which a step reads and
    // writes once.
    const StateShape state = net.state_shape();
    const auto products =
        static_cast<double>(4 * step.tokens * state.value_heads * state.head_floats());
    return linear(net.inputs.matrix.shape, step.tokens) +
           (products / cluster_.rates.attention_products_per_s) +
           (static_cast<double>(2 * state.slot_bytes()) / cluster_.rates.read_bytes_per_s) +
           gather(stage, step.tokens * net.outputs.total(), rounded_) +
           projection(stage, net.output, step.tokens, DType::f32);
  }

  double mlp(const Stage& stage, const DenseMlpWeights& dense, int64_t tokens) const {
    return projection(stage, dense.up, tokens, rounded_) +
           projection(stage, dense.down, tokens, DType::f32);
  }

  // Tokens are taken to choose evenly.
  double mlp(const Stage& stage, const ExpertsWeights& mixture, int64_t tokens) const {
    if (tokens == 0) return 0;
    double seconds = linear(mixture.router.matrix.shape, tokens) +
                     gather(stage, tokens * mixture.outputs.total(), DType::f32);
    for (const ExpertBank& bank : mixture.banks) {
      const int64_t choices = tokens * bank.choices.size();
      const int64_t used = std::min(choices, bank.experts.size());
      const int64_t each = (choices + (used / 2)) / used;
      seconds += (static_cast<double>(used) *
                  (linear(bank.up[0].shape, each) + linear(bank.down[0].shape, each))) +
                 gather(stage, choices * bank.hidden.total(), rounded_);
    }
    return seconds;
  }

  double layers(const Stage& stage, const Step& step) const {
    double seconds = 0;
    int64_t index = stage.layer_range.begin;
    for (const LayerWeights& layer : stage.layers) {
      const bool is_last = ++index == std::ssize(spec_.layers);
      const int64_t tokens = is_last ? static_cast<int64_t>(step.predicts) : step.tokens;
      seconds +=
          std::visit([&](const auto& part) { return mixer(stage, part, step); }, layer.mixer) +
          std::visit([&](const auto& part) { return mlp(stage, part, tokens); }, layer.mlp);
    }
    return seconds;
  }

  const ModelSpec& spec_;
  DType rounded_;
  const Cluster& cluster_;
  std::vector<Stage> stages_;
};

std::vector<Step> steps_of_prompt(int64_t tokens, int stages) {
  const int64_t most = default_step_limits(/*on_host=*/true).tokens;
  const int64_t chunk = stages == 1 ? most : std::min(most, pipelined_chunk(tokens, stages));
  std::vector<Step> steps;
  for (int64_t position = 0; position < tokens; position += chunk) {
    steps.push_back({position, std::min(chunk, tokens - position), position + chunk >= tokens});
  }
  return steps;
}

}  // namespace

SpeedEstimate estimate_speed(const ModelSpec& spec, WeightFormat format, const Cluster& cluster,
                             int64_t prompt_tokens) {
  const Rehearsal rehearsal(spec, format, cluster);
  const double prompt_s = rehearsal.seconds_for(steps_of_prompt(prompt_tokens, cluster.stages));
  const double token_s = rehearsal.seconds_for({{prompt_tokens, 1, true}});
  return {static_cast<double>(prompt_tokens) / prompt_s, 1 / token_s};
}

}  // namespace shardlm
