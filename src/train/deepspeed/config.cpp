#include "train/deepspeed/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <cctype>

#include "base/integers.h"
#include "train/deepspeed/keys.h"

namespace shardlm {
namespace {

using Section = DeepSpeedSection;

constexpr Limits<double> rates{0, 1e6};
constexpr Limits<double> decay_rates{0, 0.999999999};
constexpr Limits<double> batch_sizes{1, 1e7};
constexpr Limits<double> step_counts{0, 1e12};

// DeepSpeed's defaults, where they are not ours.
constexpr double default_learning_rate = 1e-3;
constexpr int64_t default_warmup_steps = 1000;
constexpr double default_cosine_floor = 1e-4;
constexpr double torch_adamw_decay = 0.01;
// What transformers fills in.
constexpr int64_t auto_micro_batch_size = 8;

std::string in_lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char each) { return std::tolower(each); });
  return text;
}

class ConfigReader {
 public:
  ConfigReader(const DeepSpeedFile& file, const FlagNames& given, TrainSettings& settings)
      : name_(file.name), root_(file), given_(given), settings_(settings) {}

  std::vector<std::string> read(int ranks) {
    read_batch_sizes(ranks);
    read_precision();
    read_zero();
    if (root_.has("optimizer")) read_optimizer();
    if (root_.has("scheduler")) read_scheduler();
    take_real(root_, "gradient_clipping", {0, 1e30}, "--max-grad-norm",
              settings_.optimizer.max_grad_norm);
    if (root_.has("activation_checkpointing") && !settings_.execution.recompute) {
      note("activation_checkpointing turns nothing on, as in DeepSpeed; --recompute does");
    }
    finish_root_section(root_, skipped_);
    if (!skipped_.empty()) {
      note(fmt::format("ignoring what only tunes DeepSpeed's speed, memory or logs: {}",
                       fmt::join(skipped_, ", ")));
    }
    return notices_;
  }

 private:
  void note(std::string_view text) { notices_.push_back(fmt::format("{}: {}", name_, text)); }

  // Takes the file's value, if it has one, unless the user's flag says otherwise.
  template <class Value, class Target>
  void take(const Section& section, std::string_view key, std::optional<Value> value,
            std::string_view flag, Target& target) {
    if (value) take(section, key, *value, flag, target);
  }

  template <class Value, class Target>
  void take(const Section& section, std::string_view key, Value value, std::string_view flag,
            Target& target) {
    if (given_.contains(flag) && target != value) {
      section.refuse(key, fmt::format("{} says otherwise. Leave one of them out", flag));
    }
    target = value;
  }

  void take_real(Section& section, std::string_view key, Limits<double> limits,
                 std::string_view flag, double& target) {
    take(section, key, section.real(key, limits), flag, target);
  }

  // DeepSpeed's default holds where neither the file nor a flag speaks.
  bool is_open(const Section& section, std::string_view key, std::string_view flag) const {
    return !section.has(key) && !given_.contains(flag);
  }

  void read_batch_sizes(int ranks) {
    constexpr std::string_view total_key = "train_batch_size";
    constexpr std::string_view micro_key = "train_micro_batch_size_per_gpu";
    constexpr std::string_view turns_key = "gradient_accumulation_steps";
    const std::optional<int64_t> own_total = root_.integer(total_key, batch_sizes);
    const std::optional<int64_t> own_micro = root_.integer(micro_key, batch_sizes);
    const std::optional<int64_t> turns = root_.integer(turns_key, batch_sizes);
    int64_t& total = settings_.batches.batch_size;
    std::optional<int64_t>& micro = settings_.execution.micro_batch_size;
    take(root_, total_key, own_total, "--batch-size", total);
    take(root_, micro_key, own_micro, "--micro-batch-size", micro);

    if (!own_total && !given_.contains("--batch-size")) {
      if (!own_micro && !turns) return;
      micro = micro.value_or(auto_micro_batch_size);
      total = *micro * turns.value_or(1) * ranks;
      if (static_cast<double>(total) > batch_sizes.most) {
        root_.refuse(turns ? turns_key : micro_key,
                     fmt::format("{} rows are too many for one update", total));
      }
    } else if (turns && !micro) {
      micro = divide_up(total, *turns * ranks);
    } else if (turns && *micro * *turns * ranks != total) {
      root_.refuse(
          turns_key,
          fmt::format(
              R"({} x a micro-batch of {} x {} rank(s) is not the batch of {}. Make one of the three "auto")",
              *turns, *micro, ranks, total));
    }
  }

  void read_precision() {
    Section half = root_.section("fp16");
    if (half.boolean("enabled").value_or(false)) {
      half.refuse("enabled",
                  "fp16 is not implemented. Enable bf16 instead, which needs no loss scaling");
    }
    const std::string_view key = root_.has("bfloat16") ? "bfloat16" : "bf16";
    Section bf16 = root_.section(key);
    if (is_open(bf16, "enabled", "--precision")) settings_.precision = WeightFormat::f32;
    if (const std::optional<bool> enabled = bf16.boolean("enabled")) {
      take(bf16, "enabled", *enabled ? WeightFormat::bf16 : WeightFormat::f32, "--precision",
           settings_.precision);
    }
    bf16.skip({"immediate_grad_update", "check_grad_overflow"}, skipped_);
    bf16.require_off({"bf16_master_weights_and_grads", "bf16_optimizer_states"});
    bf16.finish();

    Section types = root_.section("data_types");
    types.skip({"grad_accum_dtype"}, skipped_);
    types.finish();
  }

  void read_zero() {
    Section zero = root_.section("zero_optimization");
    StrategyKind& strategy = settings_.execution.strategy;
    const std::optional<int64_t> stage = zero.integer("stage", {0, 3});
    if (stage && !(stage == 3 && strategy == StrategyKind::fsdp)) {
      take(zero, "stage", all_strategies.at(*stage), "--strategy", strategy);
    }

    const std::vector<std::string> offloads = skip_offloads(zero);
    if (!offloads.empty()) {
      note(fmt::format("ignoring {}: all state stays on the ranks' devices",
                       fmt::join(offloads, ", ")));
    }

    finish_zero_section(zero, skipped_);
  }

  void read_optimizer() {
    Section section = root_.section("optimizer");
    const std::string type = in_lower_case(section.text("type"));
    if (type != "adam" && type != "adamw" && type != "sgd") {
      section.refuse("type", "only Adam, AdamW and SGD are implemented");
    }
    OptimizerSettings& optimizer = settings_.optimizer;
    take(section, "type", type == "sgd" ? OptimizerKind::sgd : OptimizerKind::adamw, "--optimizer",
         optimizer.kind);
    // DeepSpeed's own optimizer gets all parameters as one group.
    optimizer.decays_vectors = true;

    Section params = section.section("params");
    ScheduleSettings& schedule = settings_.schedule;
    if (is_open(params, "lr", "--lr")) schedule.learning_rate = default_learning_rate;
    take_real(params, "lr", rates, "--lr", schedule.learning_rate);
    // With no scheduler DeepSpeed keeps the rate, while "auto" asks for transformers' ways.
    if (!params.is_auto("lr") && is_open(root_, "scheduler", "--schedule")) {
      schedule.kind = ScheduleKind::constant;
    }
    take_real(params, "weight_decay", rates, "--weight-decay", optimizer.weight_decay);
    if (type == "sgd") {
      take_real(params, "momentum", decay_rates, "--momentum", optimizer.momentum);
      params.require_off({"dampening", "nesterov"});
    } else {
      read_adam(params, type == "adamw");
    }
    params.skip({"foreach", "fused"}, skipped_);
    params.require_off({"maximize"});
    params.finish();
    section.skip({"legacy_fusion"}, skipped_);
    section.finish();
  }

  void read_adam(Section& params, bool is_named_adamw) {
    OptimizerSettings& optimizer = settings_.optimizer;
    optimizer.decouples_decay = params.boolean("adam_w_mode").value_or(true) || is_named_adamw;
    const bool is_torchs = params.boolean("torch_adam").value_or(false);
    if (is_torchs && optimizer.decouples_decay &&
        is_open(params, "weight_decay", "--weight-decay")) {
      optimizer.weight_decay = torch_adamw_decay;
    }
    if (const auto betas = params.reals("betas", decay_rates)) {
      if (betas->size() != 2) params.refuse("betas", "must be two numbers");
      take(params, "betas", betas->front(), "--adam-beta1", optimizer.beta1);
      take(params, "betas", betas->back(), "--adam-beta2", optimizer.beta2);
    }
    take_real(params, "eps", {1e-30, 1e6}, "--adam-epsilon", optimizer.epsilon);
    if (!params.boolean("bias_correction").value_or(true)) {
      params.refuse("bias_correction", "Adam without it is not implemented");
    }
    params.require_off({"amsgrad"});
  }

  void read_scheduler() {
    Section section = root_.section("scheduler");
    ScheduleSettings& schedule = settings_.schedule;
    take(section, "type", scheduler_kind(section), "--schedule", schedule.kind);
    Section params = section.section("params");
    section.finish();

    if (is_open(params, "warmup_num_steps", "--warmup-steps")) {
      schedule.warmup_steps = default_warmup_steps;
    }
    take(params, "warmup_num_steps", params.integer("warmup_num_steps", step_counts),
         "--warmup-steps", schedule.warmup_steps);
    DeepSpeedSchedule& own = schedule.deepspeed.emplace();
    const std::string warmup = params.has("warmup_type") ? params.text("warmup_type") : "log";
    if (warmup != "log" && warmup != "linear")
      params.refuse("warmup_type", "must be log or linear");
    own.has_logarithmic_warmup = warmup == "log";

    double& peak = schedule.learning_rate;
    if (schedule.kind == ScheduleKind::cosine) {
      own.first_rate = peak * params.real("warmup_min_ratio", {0, 1}).value_or(0);
      own.last_rate = peak * params.real("cos_min_ratio", {0, 1}).value_or(default_cosine_floor);
    } else {
      // WarmupLR falls back on the optimizer's rate, but WarmupDecayLR does not.
      if (schedule.kind == ScheduleKind::linear && is_open(params, "warmup_max_lr", "--lr")) {
        peak = default_learning_rate;
      }
      take_real(params, "warmup_max_lr", rates, "--lr", peak);
      own.first_rate = own.last_rate = params.real("warmup_min_lr", rates).value_or(0);
    }
    if (schedule.kind != ScheduleKind::constant) own.total_steps = read_total_steps(params);
    if (params.integer("last_batch_iteration", {-1, step_counts.most}).value_or(-1) != -1) {
      params.refuse("last_batch_iteration",
                    "a schedule starts at -1. Use --resume to go on with a run");
    }
    params.finish();
  }

  static ScheduleKind scheduler_kind(Section& section) {
    const std::string type = section.text("type");
    if (type == "WarmupLR") return ScheduleKind::constant;
    if (type == "WarmupDecayLR") return ScheduleKind::linear;
    if (type == "WarmupCosineLR") return ScheduleKind::cosine;
    section.refuse("type", "only WarmupLR, WarmupDecayLR and WarmupCosineLR are implemented");
  }

  std::optional<int64_t> read_total_steps(Section& params) {
    constexpr std::string_view key = "total_num_steps";
    if (!params.has(key))
      params.refuse(key, R"(this scheduler needs it. "auto" is the run's length)");
    const std::optional<int64_t> total = params.integer(key, {1, step_counts.most});
    if (total && total != settings_.steps) {
      note(
          fmt::format("the schedule takes {} steps, but --steps or --epochs ends the run", *total));
    }
    return total;
  }

  std::string name_;
  Section root_;
  const FlagNames& given_;
  TrainSettings& settings_;
  std::vector<std::string> skipped_;
  std::vector<std::string> notices_;
};

}  // namespace

std::vector<std::string> apply_deepspeed_config(const DeepSpeedFile& file, int ranks,
                                                const FlagNames& given, TrainSettings& settings) {
  return ConfigReader(file, given, settings).read(ranks);
}

}  // namespace shardlm
