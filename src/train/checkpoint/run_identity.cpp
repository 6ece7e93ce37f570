#include "train/checkpoint/run_identity.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <string_view>

#include "base/checksum.h"
#include "base/error.h"
#include "formats/json/json_object.h"
#include "model/parameters/fingerprint.h"

namespace shardlm {
namespace {

// Its values are the same either way.
constexpr const char* gguf_key = "a GGUF base";

constexpr auto adjustable = std::to_array<std::string_view>(
    {gguf_key, "--adam-beta1", "--adam-beta2", "--adam-epsilon", "--max-grad-norm", "--momentum",
     "--precision", "--router-aux-loss-coef", "--dpo-beta", "--schedule", "--weight-decay"});

constexpr const char* reading_key = "data reading";
constexpr const char* fraction_key = "--eval-fraction";

std::string_view other_causes(std::string_view flag) {
  if (flag == "--data") return ", which --max-length and --chat-template change too";
  return flag == "--model" ? ", which covers its weights and its config.json" : "";
}

std::string on_or_off(bool flag) {
  return flag ? "on" : "off";
}

std::string describe_targets(const ModelSpec& spec, const LoraSettings& lora) {
  const AdapterPlan plan = plan_adapter(spec, lora);
  std::string text = fmt::format("{} modules: {}", plan.modules.size(),
                                 fmt::join(module_kinds(plan.modules), " "));
  if (plan.saved.empty()) return text;
  return fmt::format("{}; --lora-save-modules: {}, checksum {:016x}", text, plan.saved.size(),
                     checksum_of(std::as_bytes(std::span(plan.saved))));
}

// Checkpoints from before --adapter lack its key, and notice it by this one.
std::string describe_rank(const LoraSettings& lora) {
  return lora.start ? "that of --adapter" : fmt::to_string(lora.rank);
}

}  // namespace

RunIdentity identify_run(const TrainSettings& settings, const ModelSpec& spec,
                         const ParameterSource& base, const Corpus& data) {
  const OptimizerSettings& optimizer = settings.optimizer;
  const bool has_momentum = optimizer.kind == OptimizerKind::sgd && optimizer.momentum != 0;
  const std::optional<LoraSettings>& lora = settings.lora;
  const bool is_requantized = settings.base_format && !is_coded(*settings.base_format);
  return {
      {"--model", describe_model(spec, base)},
      {"--data", data.fingerprint()},
      {reading_key, "2"},
      {fraction_key, settings.eval_fraction ? fmt::to_string(*settings.eval_fraction) : "off"},
      {"--batch-size", fmt::to_string(settings.batches.batch_size)},
      {"--seed", fmt::to_string(settings.batches.seed)},
      {"--no-shuffle", on_or_off(!settings.batches.shuffle)},
      {"--pack", settings.batches.pack ? fmt::format("to {} tokens", data.max_length()) : "off"},
      {"--adapter", lora ? describe_starting_adapter(spec, *lora) : "none"},
      {"--lora-rank", lora ? describe_rank(*lora) : "off"},
      {"--lora-alpha", lora ? fmt::to_string(lora->alpha) : "off"},
      {"--lora-targets", lora ? describe_targets(spec, *lora) : "off"},
      {"--weights", is_requantized ? std::string(name_of(*settings.base_format)) : "as stored"},
      {gguf_key, settings.base_format && !is_requantized ? "in its own types" : "widened"},
      {"--dpo-beta", data.has_preferences()
                         ? fmt::to_string(settings.dpo_beta.value_or(default_dpo_beta))
                         : "off"},
      {"--router-aux-loss-coef", fmt::to_string(settings.balancing_coefficient)},
      {"--optimizer",
       fmt::format("{}{}", name_of(optimizer.kind), has_momentum ? " with momentum" : "")},
      {"--adam-beta1", fmt::to_string(optimizer.beta1)},
      {"--adam-beta2", fmt::to_string(optimizer.beta2)},
      {"--adam-epsilon", fmt::to_string(optimizer.epsilon)},
      {"--max-grad-norm", fmt::to_string(optimizer.max_grad_norm)},
      {"--momentum", fmt::to_string(optimizer.momentum)},
      {"--precision", std::string(name_of(settings.precision))},
      {"--schedule", describe(settings.schedule)},
      {"--weight-decay",
       fmt::format("{}{}{}", optimizer.weight_decay, optimizer.decouples_decay ? "" : ", coupled",
                   optimizer.decays_vectors ? ", on biases and norms too" : "")},
  };
}

bool has_first_reading(const RunIdentity& saved) {
  return !saved.contains(reading_key);
}

std::vector<std::string> compare_runs(RunIdentity saved, const RunIdentity& present,
                                      const Corpus& data) {
  std::vector<std::string> notices;
  if (has_first_reading(saved) && data.summary().rows_without_targets > 0) {
    notices.emplace_back(
        "the checkpoint's version kept rows without targets in its batches. They are left out from "
        "here on, which changes the order of the others");
  }
  // What the versions without these did.
  saved.emplace(fraction_key, "off");
  saved.emplace("--weights", "as stored");
  saved.emplace(gguf_key, "widened");
  std::string conflicts;
  for (const auto& [flag, value] : present) {
    const auto found = saved.find(flag);
    if (found == saved.end() || found->second == value) continue;
    const std::string change =
        fmt::format("{} was ({}) and is now ({})", flag, printable(found->second), value);
    if (std::ranges::find(adjustable, flag) != adjustable.end()) {
      notices.push_back(change);
    } else if (flag == "--data" && has_first_reading(saved) &&
               data.could_have_given(found->second)) {
      notices.push_back(change +
                        ", as the checkpoint's version read text and masks by other rules");
    } else {
      conflicts += fmt::format("{}{}; ", change, other_causes(flag));
    }
  }
  if (conflicts.empty()) return notices;
  throw InputError(
      "--resume: the checkpoint is of another run: {}use its settings, or a new --output",
      conflicts);
}

}  // namespace shardlm
