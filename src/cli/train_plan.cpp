#include "cli/train_plan.h"

#include <fmt/format.h>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/table.h"
#include "formats/json/json_file.h"
#include "train/training_memory.h"

namespace shardlm {
namespace {

std::string describe_training(const Json& plan) {
  Table table{{"rank", "weights MiB", "gradients MiB", "optimizer MiB", "activations MiB",
               "other MiB", "total MiB"}};
  for (const Json& rank : plan["ranks"]) {
    auto& row = table.emplace_back();
    for (const Json& value : rank) {
      row.push_back(value.is_number_float() ? fmt::format("{:.1f}", value.get<double>())
                                            : value.dump());
    }
  }
  return fmt::format(
      "{}, {} layers; training {} parameters in {} with {}\n"
      "{} rows of up to {} tokens in an update, and up to {} tokens at a time on a rank\n\n{}",
      plan["family"].get<std::string>(), plan["layers"].get<int64_t>(),
      format_count(plan["trained_parameters"].get<int64_t>()), plan["precision"].get<std::string>(),
      plan["strategy"].get<std::string>(), plan["batch_size"].get<int64_t>(),
      plan["max_length"].get<int64_t>(), plan["micro_batch_tokens"].get<int64_t>(),
      format_table(table));
}

}  // namespace

std::string describe_training_plan(const ModelSpec& spec, const TrainSettings& settings,
                                   const std::vector<double>& shares, bool on_host, bool json) {
  const int64_t max_length = choose_max_length(spec, settings.rows);
  const FlatLayout layout(spec, settings.precision, settings.lora);
  const auto tape_for = [&](double share) {
    const double part = share / std::reduce(shares.begin(), shares.end());
    return plan_tape(spec, layout, settings, part, max_length, on_host);
  };
  const double largest_share = std::ranges::max(shares);
  const TapePlan largest = tape_for(largest_share);
  Json plan{{"family", spec.family},
            {"layers", spec.layers.size()},
            {"trained_parameters", layout.trained_parameters()},
            {"strategy", name_of(settings.execution.strategy)},
            {"precision", name_of(settings.precision)},
            {"batch_size", settings.batches.batch_size},
            {"max_length", max_length},
            {"micro_batch_tokens", largest.limits.tokens}};
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    // All ranks reserve the same, but on a host only what is used takes up memory.
    const TapePlan tape =
        on_host && shares[rank] < largest_share ? tape_for(shares[rank]) : largest;
    const TrainingMemory memory =
        plan_training_memory({layout, settings, tape, shares, on_host}, rank);
    plan["ranks"].push_back({{"rank", rank},
                             {"weights_mb", in_mebibytes(memory.weight_bytes)},
                             {"gradients_mb", in_mebibytes(memory.gradient_bytes)},
                             {"optimizer_mb", in_mebibytes(memory.optimizer_bytes)},
                             {"activations_mb", in_mebibytes(memory.activation_bytes)},
                             {"other_mb", in_mebibytes(memory.other_bytes)},
                             {"total_mb", in_mebibytes(memory.total_bytes())}});
  }
  return json ? plan.dump() + '\n' : describe_training(plan);
}

}  // namespace shardlm
