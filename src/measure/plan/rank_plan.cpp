#include "measure/plan/rank_plan.h"

#include <fmt/format.h>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "infer/agreement.h"
#include "measure/table.h"
#include "runtime/host_cpus.h"
#include "runtime/model.h"
#include "train/training_memory.h"

namespace shardlm {
namespace {

constexpr int64_t default_context = 4096;

Json as_pair(Range range) {
  return Json::array({range.begin, range.end});
}

std::string describe_range(const Json& pair) {
  const Range range{pair[0], pair[1]};
  if (range.empty()) return "none";
  if (range.size() == 1) return std::to_string(range.begin);
  return fmt::format("{}-{}", range.begin, range.end - 1);
}

void add_table_size(const ModelSpec& spec, Json& plan) {
  if (const int64_t bytes = spec.ngram_table_bytes(); bytes > 0)
    plan["ngram_tables_mb"] = in_mebibytes(bytes);
}

std::string describe_table_size(const Json& plan) {
  if (!plan.contains("ngram_tables_mb")) return "";
  return fmt::format("Beside these, {:.1f} MiB of n-gram tables stay on the disk\n",
                     plan["ngram_tables_mb"].get<double>());
}

std::string rank_table(const Json& plan) {
  Table table{{"rank", "layers", "query heads", "KV heads", "MLP rows", "vocabulary", "weights MiB",
               "KV cache MiB", "working MiB", "total MiB"}};
  for (const Json& rank : plan["ranks"]) {
    auto& row = table.emplace_back(1, rank["rank"].dump());
    for (const char* key : {"layers", "query_heads", "kv_heads", "mlp_rows", "vocabulary_rows"}) {
      row.push_back(describe_range(rank[key]));
    }
    for (const char* key : {"weights_mb", "kv_cache_mb", "working_mb", "total_mb"}) {
      row.push_back(fmt::format("{:.1f}", rank[key].get<double>()));
    }
  }
  return format_table(table);
}

std::string inference_as_text(const Json& plan) {
  return fmt::format(
      "{}, {} layers, {:.1f} million parameters in {}; KV cache for {} x {} tokens\n{}\n{}",
      plan["family"].get<std::string>(), plan["layers"].get<int64_t>(),
      plan["parameters"].get<double>() / 1e6, plan["weights"].get<std::string>(),
      plan["batch_size"].get<int64_t>(), plan["max_context"].get<int64_t>(),
      describe_table_size(plan),
      plan.contains("estimate") ? describe_estimate(plan["estimate"]) : rank_table(plan));
}

std::string training_as_text(const Json& plan) {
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
      "{} rows of up to {} tokens in an update, and up to {} tokens at a time on a rank\n{}\n{}",
      plan["family"].get<std::string>(), plan["layers"].get<int64_t>(),
      format_count(plan["trained_parameters"].get<int64_t>()), plan["precision"].get<std::string>(),
      plan["strategy"].get<std::string>(), plan["batch_size"].get<int64_t>(),
      plan["max_length"].get<int64_t>(), plan["micro_batch_tokens"].get<int64_t>(),
      describe_table_size(plan), format_table(table));
}

}  // namespace

RankPlan::RankPlan(const CutSettings& cut, DeviceKind device)
    : cut_(cut), on_host_(device == DeviceKind::cpu) {
  if (cut_.follows_speeds) {
    throw InputError(
        "--split auto times running ranks, and plan starts none. Give the shares, which "
        "`shardlm doctor` prints for unlike ranks");
  }
  const int ranks = cut_.rank_count().value_or(1);
  shares_ = cut_.shares(ranks);
  if (!cut_.follows_nodes || !cut_.split.empty()) return;
  const std::vector<std::vector<Core>> allowed(ranks, HostCpus().allowed_cores());
  for (int rank = 0; rank < ranks; ++rank) {
    shares_[rank] = place_rank(allowed, rank, cpu_quota(), std::nullopt).threads;
  }
}

std::string RankPlan::describe_inference(const ModelSpec& spec, WeightFormat format,
                                         int64_t batch_size, std::optional<int64_t> max_context,
                                         const std::optional<EstimateSettings>& estimate,
                                         bool json) const {
  check_device_runs(spec, on_host_);
  const int64_t context = within_context(spec, "--max-context", max_context, default_context);
  Json plan{{"family", spec.family},
            {"layers", spec.layers.size()},
            {"parameters", count_parameters(spec)},
            {"weights", name_of(format)},
            {"batch_size", batch_size},
            {"max_context", context},
            {"stages", cut_.stages}};
  add_table_size(spec, plan);
  const KvDemand demand = demand_of_batch(batch_size, context);
  for (int rank = 0; rank < std::ssize(shares_); ++rank) {
    plan["ranks"].push_back(plan_rank(spec, format, rank, demand));
  }
  if (estimate) plan["estimate"] = estimate_cuts(spec, format, cut_, demand, *estimate);
  return json ? plan.dump() + '\n' : inference_as_text(plan);
}

Json RankPlan::plan_rank(const ModelSpec& spec, WeightFormat format, int rank,
                         const KvDemand& demand) const {
  const Partition partition = partition_of(rank, shares_, cut_.stages);
  const WeightLayout weights = lay_out_weights(spec, format, partition);
  // A stage may have no layer, and only the first has the head.
  const LayerWeights layer = weights.layers.empty() ? LayerWeights{} : weights.layers.front();
  const auto own_rows = [&](const Split& rows) {
    return rows.parts() == 0 ? Range{} : rows.share(partition.rank);
  };
  const AttentionWeights* const first_attention = weights.first_attention();
  const auto attention = first_attention != nullptr ? *first_attention : AttentionWeights{};
  const StepLimits limits = default_step_limits(on_host_);
  const RankMemory memory = plan_rank_memory(spec, weights, limits, on_host_);
  const CacheSize cache = cache_range(cache_shape_of(spec), demand, limits).smallest();
  return {{"rank", rank},
          {"stage", partition.stage},
          {"layers", as_pair(weights.layer_range)},
          {"query_heads", as_pair(attention.query_heads)},
          {"kv_heads", as_pair(attention.kv_heads)},
          {"mlp_rows", as_pair(own_rows(layer.mlp_hidden()))},
          {"vocabulary_rows", as_pair(own_rows(weights.outer.head.outputs))},
          {"weights_mb", in_mebibytes(memory.weights_bytes)},
          {"kv_cache_mb", in_mebibytes(memory.cache.bytes(cache))},
          {"working_mb", in_mebibytes(memory.working_bytes)},
          {"total_mb", in_mebibytes(memory.total_bytes(cache))}};
}

std::string RankPlan::describe_training(const ModelSpec& spec, TrainSettings settings,
                                        bool json) const {
  // As a run on one host decides it.
  std::optional<bool>& overlap = settings.execution.overlap;
  overlap = shares_.size() > 1 && overlap.value_or(!on_host_);
  const int64_t max_length = choose_max_length(spec, settings.rows);
  const FlatLayout layout(spec, settings);
  const auto tape_for = [&](double share) {
    const double part = share / std::reduce(shares_.begin(), shares_.end());
    return plan_tape(spec, layout, settings, part, max_length, on_host_);
  };
  const double largest_share = std::ranges::max(shares_);
  const TapePlan largest = tape_for(largest_share);
  Json plan{{"family", spec.family},
            {"layers", spec.layers.size()},
            {"trained_parameters", layout.trained_parameters()},
            {"strategy", name_of(settings.execution.strategy)},
            {"precision", name_of(settings.precision)},
            {"weights", name_of(settings.base_format.value_or(settings.precision))},
            {"same_bits", settings.execution.same_bits.value_or(false)},
            {"batch_size", settings.batches.batch_size},
            {"max_length", max_length},
            {"micro_batch_tokens", largest.limits.tokens}};
  add_table_size(spec, plan);
  for (int rank = 0; rank < std::ssize(shares_); ++rank) {
    // All ranks reserve the same, but on a host only what is used takes up memory.
    const TapePlan tape =
        on_host_ && shares_[rank] < largest_share ? tape_for(shares_[rank]) : largest;
    const TrainingMemory memory =
        plan_training_memory({layout, settings, tape, shares_, on_host_}, rank);
    plan["ranks"].push_back({{"rank", rank},
                             {"weights_mb", in_mebibytes(memory.weight_bytes)},
                             {"gradients_mb", in_mebibytes(memory.gradient_bytes)},
                             {"optimizer_mb", in_mebibytes(memory.optimizer_bytes)},
                             {"activations_mb", in_mebibytes(memory.activation_bytes)},
                             {"other_mb", in_mebibytes(memory.other_bytes)},
                             {"total_mb", in_mebibytes(memory.total_bytes())}});
  }
  return json ? plan.dump() + '\n' : training_as_text(plan);
}

}  // namespace shardlm
