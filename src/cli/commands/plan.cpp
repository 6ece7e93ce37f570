// shardlm plan: what each rank would hold for inference or training, and how fast inference would
// be, from the config alone.
#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/train_flags.h"
#include "launch/output.h"
#include "measure/plan/rank_plan.h"
#include "model/adapters/adapter.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

class PlanCommand final : public Command {
 public:
  Usage usage() const override {
    return {"plan", "Show what each rank would hold, or estimate the speed",
            "shardlm plan --model openai-community/gpt2 --split 2,1,1"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_, {"--adapter", "--weight-cache"});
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
    flags.replace_help({"--adapter", "DIR", "A LoRA adapter to run, or to go on training"});
    add_estimate_flags(flags);
    add_json_flag(flags, json_);
  }

  void run(Launcher& /*launcher*/) override {
    if (!estimates_ && !estimate_flags_.empty()) {
      throw InputError("{} needs --estimate", *estimate_flags_.begin());
    }
    const bool trains = training_.given.contains("--strategy");
    if (estimates_ && (trains || device_ != DeviceKind::cpu)) {
      throw InputError("--estimate is for inference on CPUs");
    }
    const RankPlan plan(cut_, device_);
    const std::filesystem::path folder =
        find_base_folder(model_.name, training_.adapter, console(), ModelFiles::config).folder;
    print_output(trains ? plan_training(plan, folder) : plan_inference(plan, folder));
  }

 private:
  void add_estimate_flags(Flags& flags) {
    flags.add_switch("--estimate",
                     "Time this host, and estimate the speed of --ranks hosts like it", estimates_);
    Flags group;
    group.add_number({"--latency", "MS", "Of the hosts' link, one way"}, estimate_.latency_ms,
                     {0, 1e5});
    group.add_number({"--bandwidth", "GBIT", "Of that link, in Gbit/s"}, estimate_.gigabits_per_s,
                     {1e-6, 1e6});
    group.add_number({"--input-length", "N", "Tokens in the estimate's prompt (default: 512)"},
                     estimate_.prompt_tokens, {1, 1e7});
    group.add_number({"--threads", "T", "Cores of each host (default: this one's)"},
                     estimate_.threads, {1, max_threads});
    add_isa_flag(group, estimate_.isa);
    flags.adopt_noting(group, estimate_flags_);
  }

  std::string plan_training(const RankPlan& plan, const std::filesystem::path& folder) const {
    if (model_.kv) throw InputError("--kv is for inference");
    if (cut_.stages > 1) throw InputError("--stages is for inference; use --strategy fsdp");
    if (context_) throw InputError("--max-context is for inference; use --max-length");
    TrainingRequest request = training_;
    request.weights = model_.weights;
    if (request.weights) request.given.emplace("--weights");
    const TrainSettings settings = settle_for_device(
        request.settings_for(folder), read_model_spec(folder), device_ == DeviceKind::cpu);
    return plan.describe_training(read_training_spec(folder, settings), settings, json_);
  }

  std::string plan_inference(const RankPlan& plan, const std::filesystem::path& folder) const {
    ModelSpec spec = read_model_spec(folder);
    spec.stretch_context(context_);
    int64_t batch_size = 1;
    for (const std::string& flag : training_.given) {
      if (flag == "--adapter") continue;
      if (flag != "--batch-size") throw InputError("{} is for training; add --strategy", flag);
      batch_size = training_.settings.batches.batch_size;
    }
    const bool on_host = device_ == DeviceKind::cpu;
    const WeightFormat format = choose_format(model_.weights, folder, spec);
    spec.kv_dtype = choose_kv_dtype(model_.kv, spec, format, on_host);
    if (const auto& adapter = training_.adapter) {
      attach_adapter(random_parameters(DType::f32), spec, format, *adapter);
    }
    return plan.describe_inference(spec, format, batch_size, context_,
                                   estimates_ ? std::optional(estimate_) : std::nullopt, json_);
  }

  ModelSettings model_;
  CutFlags cut_;
  TrainFlags training_;
  bool estimates_ = false;
  EstimateSettings estimate_;
  FlagNames estimate_flags_;
  DeviceKind device_ = DeviceKind::cpu;
  std::optional<int64_t> context_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> plan_command() {
  return std::make_unique<PlanCommand>();
}

}  // namespace shardlm
