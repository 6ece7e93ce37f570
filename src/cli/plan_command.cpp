// shardlm plan: what each rank would hold for inference or training, and how fast inference would
// be, from the config alone.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/host_cpus.h"
#include "cli/model_flags.h"
#include "cli/model_folder.h"
#include "cli/speed_plan.h"
#include "cli/table.h"
#include "cli/train_flags.h"
#include "cli/train_plan.h"
#include "formats/json/json_file.h"
#include "infer/agreement.h"
#include "launch/output.h"
#include "model/families/family.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

constexpr int64_t default_context = 4096;

int64_t count_parameters(const ModelSpec& spec) {
  int64_t count = 0;
  for (const Parameter& parameter : spec.parameters) {
    count += parameter.rows * parameter.columns;
  }
  return count;
}

Json as_pair(Range range) {
  return Json::array({range.begin, range.end});
}

std::string describe_range(const Json& pair) {
  const Range range{pair[0], pair[1]};
  if (range.empty()) return "none";
  if (range.size() == 1) return std::to_string(range.begin);
  return fmt::format("{}-{}", range.begin, range.end - 1);
}

std::string describe_ranks(const Json& plan) {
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

std::string describe(const Json& plan) {
  return fmt::format(
      "{}, {} layers, {:.1f} million parameters in {}; KV cache for {} x {} tokens\n\n{}",
      plan["family"].get<std::string>(), plan["layers"].get<int64_t>(),
      plan["parameters"].get<double>() / 1e6, plan["weights"].get<std::string>(),
      plan["batch_size"].get<int64_t>(), plan["max_context"].get<int64_t>(),
      plan.contains("estimate") ? describe_estimate(plan["estimate"]) : describe_ranks(plan));
}

class PlanCommand final : public Command {
 public:
  Usage usage() const override {
    return {"plan", "Show what each rank would hold, or estimate the speed",
            "shardlm plan --model openai-community/gpt2 --split 2,1,1"};
  }

  void add_flags(Flags& flags) override {
    model_.add_to(flags);
    cut_.add_to(flags);
    flags.replace_help(
        {"--split", "A,B,...", "Each rank's share of the work (default: equal shares)"});
    cut_.add_stages_to(flags);
    flags.add_choice({"--device", "cpu|cuda", "Where the ranks would run"}, device_,
                     std::vector{DeviceKind::cpu, DeviceKind::cuda});
    flags.add_number({"--max-context", "N", "Tokens in a sequence (default: up to 4096)"}, context_,
                     {1, 2e9});
    training_.add_strategy_flag(flags);
    training_.add_memory_flags(flags);
    flags.replace_help({"--batch-size", "N",
                        "Sequences at a time (default: 1), or rows of an update (default: 8)"});
    flags.replace_help(
        {"--strategy", "NAME", "Plan for training: ddp, zero1, zero2, zero3 or fsdp"});
    speeds_.add_to(flags);
    add_json_flag(flags, json_);
  }

  void run(Launcher& /*launcher*/) override {
    if (speeds_.is_wanted() && (training_.is_given("--strategy") || device_ != DeviceKind::cpu)) {
      throw InputError("--estimate is for inference on CPUs");
    }
    const std::vector<double> shares = planned_shares();
    const std::filesystem::path folder = model_folder(model_.model, ModelFiles::config);
    if (training_.is_given("--strategy")) {
      plan_training(read_trainable_spec(folder), shares);
    } else {
      plan_inference(read_model_spec(folder), shares);
    }
  }

 private:
  std::vector<double> planned_shares() const {
    if (cut_.follows_speeds) {
      throw InputError(
          "--split auto times running ranks, and plan starts none. Give the shares, which "
          "`shardlm doctor` prints for unlike ranks");
    }
    const int ranks = cut_.rank_count().value_or(1);
    std::vector<double> shares = cut_.shares(ranks);
    if (!cut_.follows_nodes || !cut_.split.empty()) return shares;
    const std::vector<std::vector<Core>> allowed(ranks, HostCpus().allowed_cores());
    for (int rank = 0; rank < ranks; ++rank) {
      shares[rank] = place_rank(allowed, rank, cpu_quota(), std::nullopt).threads;
    }
    return shares;
  }

  void plan_training(const ModelSpec& spec, const std::vector<double>& shares) const {
    if (model_.weights) throw InputError("--weights is for inference; use --precision");
    if (cut_.stages > 1) throw InputError("--stages is for inference; use --strategy fsdp");
    if (context_) throw InputError("--max-context is for inference; use --max-length");
    const bool on_host = device_ == DeviceKind::cpu;
    TrainSettings settings = training_.settings_for(spec);
    // As a run on one host decides it.
    std::optional<bool>& overlap = settings.execution.overlap;
    overlap = shares.size() > 1 && overlap.value_or(!on_host);
    print_output(describe_training_plan(spec, settings, shares, on_host, json_));
  }

  void plan_inference(const ModelSpec& spec, const std::vector<double>& shares) {
    for (const std::string& flag : training_.given()) {
      if (flag != "--batch-size") throw InputError("{} is for training; add --strategy", flag);
      batch_size_ = training_.unchecked_settings_for(spec).batches.batch_size;
    }
    check_device_runs(spec, device_ == DeviceKind::cpu);
    const WeightFormat format = model_.format_for(spec);
    const int64_t context = context_.value_or(std::min(default_context, spec.context));
    if (context > spec.context) {
      throw InputError("--max-context {} is past the model's context of {}", context, spec.context);
    }

    Json plan{{"family", spec.family},
              {"layers", spec.layers.size()},
              {"parameters", count_parameters(spec)},
              {"weights", name_of(format)},
              {"batch_size", batch_size_},
              {"max_context", context},
              {"stages", cut_.stages}};
    const KvDemand demand = demand_of_batch(batch_size_, context);
    for (int rank = 0; rank < std::ssize(shares); ++rank) {
      plan["ranks"].push_back(plan_rank(spec, format, rank, shares, demand));
    }
    if (speeds_.is_wanted()) plan["estimate"] = speeds_.estimate(spec, format, cut_, demand);
    print_output(json_ ? plan.dump() + '\n' : describe(plan));
  }

  Json plan_rank(const ModelSpec& spec, WeightFormat format, int rank,
                 const std::vector<double>& shares, const KvDemand& demand) const {
    const Partition partition = partition_of(rank, shares, cut_.stages);
    const WeightLayout weights = lay_out_weights(spec, format, partition);
    // A stage may have no layer, and only the first has the head.
    const LayerWeights layer = weights.layers.empty() ? LayerWeights{} : weights.layers.front();
    const auto own_rows = [&](const Split& rows) {
      return rows.parts() == 0 ? Range{} : rows.share(partition.rank);
    };
    const AttentionWeights* const first_attention = weights.first_attention();
    const auto attention = first_attention != nullptr ? *first_attention : AttentionWeights{};
    const bool on_host = device_ == DeviceKind::cpu;
    const StepLimits limits = default_step_limits(on_host);
    const RankMemory memory = plan_rank_memory(spec, weights, limits, on_host);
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

  ModelFlags model_;
  CutFlags cut_;
  TrainFlags training_;
  SpeedPlan speeds_;
  DeviceKind device_ = DeviceKind::cpu;
  std::optional<int64_t> context_;
  int64_t batch_size_ = 1;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> plan_command() {
  return std::make_unique<PlanCommand>();
}

}  // namespace shardlm
