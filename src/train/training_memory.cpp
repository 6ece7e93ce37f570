#include "train/training_memory.h"

#include <fmt/ranges.h>
#include <string>
#include <vector>

#include "base/error.h"
#include "train/optimizer.h"

namespace shardlm {
namespace {

// A GPU's budget already leaves room for scratch.
constexpr int64_t host_allowance_bytes = 48 * mebibyte;

std::vector<std::string> remedies(const TrainingDemand& demand, const TrainingMemory& memory) {
  const TrainSettings& settings = demand.settings;
  std::vector<std::string> found;
  if (!settings.lora && !settings.from_scratch) found.emplace_back("--lora-rank 16");
  if (memory.activation_bytes > memory.total_bytes() / 10) {
    if (!settings.execution.recompute) found.emplace_back("--recompute");
    found.emplace_back("a smaller --micro-batch-size or --max-length");
  }
  if (settings.lora && !settings.base_format) {
    if (demand.on_host) found.emplace_back("--weights q4");
    if (settings.precision == WeightFormat::f32) found.emplace_back("--precision bf16");
  }
  if (settings.execution.same_bits == true && memory.gradient_bytes > memory.total_bytes() / 5) {
    found.emplace_back("--same-bits off");
  }
  return found;
}

}  // namespace

ShardSettings shard_settings(const TrainingDemand& demand, int rank) {
  const TrainSettings& settings = demand.settings;
  return {.sharding = sharding_of(settings.execution.strategy),
          .dtype = activation_dtype(settings.precision),
          .partition = {rank, demand.shares},
          .keep_gathered = settings.execution.keep_gathered,
          .overlap = settings.execution.overlap.value_or(false),
          .same_bits = settings.execution.same_bits.value_or(false),
          .keeps_start = demand.keeps_start};
}

TrainingMemory plan_training_memory(const TrainingDemand& demand, int rank) {
  const ShardLayout shards = lay_out_shards(demand.layout.units(), shard_settings(demand, rank));
  const int64_t kinds = std::ssize(state_kinds(demand.settings.optimizer));
  return {.weight_bytes = shards.weight_bytes,
          .gradient_bytes = shards.gradient_bytes,
          .optimizer_bytes = kinds * shards.kept_elements * size_of(DType::f32),
          .activation_bytes = demand.tape.bytes,
          .other_bytes = demand.on_host ? host_allowance_bytes : 0};
}

void check_training_fits(const TrainingDemand& demand, std::span<const int> ranks,
                         const MemoryBudget& budget) {
  TrainingMemory memory;
  int64_t bytes = 0;
  for (const int rank : ranks) {
    memory = plan_training_memory(demand, rank);
    // Most of the allowance is in use by now, and so is out of the budget.
    bytes += memory.total_bytes() - (memory.other_bytes / 2);
  }
  if (bytes <= budget.available_bytes) return;
  std::vector<std::string> advice = remedies(demand, memory);
  advice.emplace_back("more memory");
  const bool could_shard = demand.shares.size() > 1 &&
                           sharding_of(demand.settings.execution.strategy) < Sharding::parameters;
  throw InputError(
      "not enough memory to train: {} rank{} would need {} MiB, but {} allows {} MiB. Try {}. {}"
      "`shardlm plan --strategy {}` shows where it goes",
      ranks.size(), ranks.size() == 1 ? "" : "s", divide_up(bytes, mebibyte), budget.limited_by,
      budget.available_bytes / mebibyte, fmt::join(advice, ", or "),
      could_shard ? "With --strategy fsdp each rank holds less. " : "",
      name_of(demand.settings.execution.strategy));
}

}  // namespace shardlm
