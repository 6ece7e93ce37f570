// Walks through the steps that TpDecoder would run, on the shapes that each rank would hold, and
// adds up times in place of numbers.
#include "infer/speed/speed_estimate.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "device/idle_queue.h"
#include "infer/step/workspace.h"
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

// The first token waits for memory, and the others for arithmetic.
double product_seconds(const HostRates& rates, const MatrixShape& shape, int64_t tokens) {
  if (tokens == 0 || shape.outputs == 0) return 0;
  return (static_cast<double>(shape.bytes()) / rates.read_bytes_per_s) +
         (static_cast<double>((tokens - 1) * shape.rows() * shape.columns) / rates.products_per_s);
}

double rounding_seconds(const HostRates& rates, int64_t columns, int64_t tokens) {
  return static_cast<double>(std::max<int64_t>(tokens - 1, 0) * columns) / rates.inputs_per_s;
}

double linear_seconds(const HostRates& rates, const MatrixShape& shape, int64_t tokens) {
  if (shape.outputs == 0) return 0;
  return rounding_seconds(rates, shape.columns, tokens) + product_seconds(rates, shape, tokens);
}

// Some kernels of a rank, and the gather that ends them.
struct Stretch {
  double seconds = 0;
  int64_t gathered_bytes = 0;
};

// Stands in for a rank's queue and its link, and notes what each call would take.
class CostModel final : public IdleQueue, public IdleLink {
 public:
  CostModel(const HostRates& rates, const Step& step) : rates_(rates), step_(step) {}

  void run(const Kernel& kernel) override {
    stretches.back().seconds +=
        std::visit([&](const auto& kind) { return seconds_of(kind); }, kernel);
  }

  void all_gather_columns(const Tensor& tensor, const Split& /*columns*/) override {
    stretches.back().gathered_bytes = tensor.rows * tensor.row_bytes();
    stretches.emplace_back();
  }

  std::vector<Stretch> stretches{1};

 private:
  // Small beside the others.
  static double seconds_of(const auto& /*kernel*/) { return 0; }

  double seconds_of(const Linear& kernel) const {
    const auto seconds = kernel.has_rounded_input() ? product_seconds : linear_seconds;
    return seconds(rates_, kernel.weights.shape, kernel.input.rows);
  }

  double seconds_of(const RoundInput& kernel) const {
    return rounding_seconds(rates_, kernel.blocks.size() * block_columns, kernel.input.rows);
  }

  double seconds_of(const Attention& kernel) const {
    const KvShape& cache = kernel.cache.shape;
    const int64_t middle = middle_end();
    const int64_t seen = kernel.window > 0 ? std::min(middle, kernel.window)
                                           : kernel.sparsity.count_seen(middle - 1);
    const int64_t for_head = 2 * seen * cache.head_dim;
    return attention_seconds(for_head * cache.heads * size_of(cache.dtype),
                             for_head * kernel.query_heads * kernel.qkv.rows);
  }

  double seconds_of(const ChooseGroups& kernel) const {
    if (kernel.choice().is_dense_at(middle_end() - 1)) return 0;
    const IndexShape& cache = kernel.cache.shape;
    const int64_t elements = middle_end() / cache.group_tokens * cache.head_dim;
    return attention_seconds(elements * size_of(cache.dtype),
                             elements * kernel.query_heads() * step_.tokens);
  }

  // A token takes four products in f32 with each element of the state, which a step reads and
  // writes once.
  double seconds_of(const DeltaRule& kernel) const {
    const StateShape& state = kernel.states.shape;
    return attention_seconds(2 * state.state_bytes(),
                             4 * step_.tokens * state.value_heads * state.head_floats());
  }

  double seconds_of(const ExpertsUp& kernel) const {
    return experts_seconds(kernel.weights, kernel.output.rows);
  }

  double seconds_of(const ExpertsDown& kernel) const {
    return experts_seconds(kernel.weights, kernel.input.rows);
  }

  // The positions up to the step's middle token.
  int64_t middle_end() const { return step_.position + divide_up(step_.tokens, 2); }

  double attention_seconds(int64_t bytes, int64_t products) const {
    return (static_cast<double>(bytes) / rates_.read_bytes_per_s) +
           (static_cast<double>(products) / rates_.attention_products_per_s);
  }

  // Tokens are taken to choose evenly.
  double experts_seconds(std::span<const Matrix> experts, int64_t choices) const {
    const int64_t used = std::min(choices, std::ssize(experts));
    return static_cast<double>(used) *
           linear_seconds(rates_, experts.front().shape, (choices + (used / 2)) / used);
  }

  const HostRates& rates_;
  Step step_;
};

// What each of a stage's ranks holds.
using Stage = std::vector<WeightLayout>;

class Rehearsal {
 public:
  Rehearsal(const ModelSpec& spec, WeightFormat format, const Cluster& cluster)
      : spec_(spec), cluster_(cluster), stages_(cluster.stages) {
    const std::vector<double> shares(cluster.hosts, 1.0);
    for (int rank = 0; rank < cluster.hosts; ++rank) {
      const Partition partition = partition_of(rank, shares, cluster.stages);
      stages_[partition.stage].push_back(lay_out_weights(spec, format, partition));
      // A large mixture has far more of these than an estimate should hold for every host.
      stages_[partition.stage].back().placements = std::vector<PlacedRows>();
    }
  }

  // A stage starts a step when it has passed on the one before, and the stage before it is done.
  double seconds_for(const std::vector<Step>& steps) const {
    std::vector<double> free_at(stages_.size());
    for (const Step& step : steps) {
      free_at[0] += (small_collectives * latency_among(stages_[0])) +
                    (2 * gather(stages_[0], residual_bytes(step.tokens)));
      for (size_t stage = 0; stage < stages_.size(); ++stage) {
        if (stage > 0) {
          const double start = std::max(free_at[stage - 1], free_at[stage]);
          free_at[stage - 1] = start + sending(residual_bytes(step.tokens));
          free_at[stage] = free_at[stage - 1] + entering(stages_[stage], step.tokens);
        }
        free_at[stage] += layers(stages_[stage], step);
      }
    }
    const double returning =
        stages_.size() == 1 ? 0 : sending(residual_bytes(1)) + entering(stages_[0], 1);
    double head = 0;
    for (const WeightLayout& weights : stages_[0]) {
      head =
          std::max(head, linear_seconds(cluster_.rates, weights.outer.head.matrices[0].shape, 1));
    }
    return free_at.back() + returning + head;
  }

 private:
  int64_t residual_bytes(int64_t tokens) const {
    return tokens * spec_.carried_columns() * size_of(DType::f32);
  }

  double latency_among(const Stage& stage) const {
    return cluster_.link.latency_s * static_cast<double>(std::bit_width(stage.size() - 1));
  }

  double sending(int64_t bytes) const {
    return static_cast<double>(bytes) / cluster_.link.bytes_per_s;
  }

  double gather(const Stage& stage, int64_t bytes) const {
    if (stage.size() == 1 || bytes == 0) return 0;
    const auto ranks = static_cast<double>(stage.size());
    return latency_among(stage) + (sending(bytes) * (ranks - 1) / ranks);
  }

  // The residual reaches the stage's first rank, which broadcasts it.
  double entering(const Stage& stage, int64_t tokens) const {
    return cluster_.link.latency_s + (2 * gather(stage, residual_bytes(tokens)));
  }

  // Each gather waits for the slowest rank.
  double layers(const Stage& stage, const Step& step) const {
    std::vector<Stretch> slowest;
    for (const WeightLayout& weights : stage) {
      CostModel rank(cluster_.rates, step);
      rehearse_layers(spec_, weights, {.tokens = step.tokens, .sequences = step.predicts ? 1 : 0},
                      rank, rank);
      slowest.resize(rank.stretches.size());
      for (size_t index = 0; index < slowest.size(); ++index) {
        slowest[index] =
            std::ranges::max(rank.stretches[index], slowest[index], {}, &Stretch::seconds);
      }
    }
    double seconds = 0;
    for (const Stretch& stretch : slowest) {
      seconds += stretch.seconds + gather(stage, stretch.gathered_bytes);
    }
    return seconds;
  }

  const ModelSpec& spec_;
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
