#include "train/run_identity.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string_view>

#include "base/error.h"
#include "formats/json_object.h"

namespace shardlm {
namespace {

constexpr auto adjustable = std::to_array<std::string_view>(
    {"--adam-beta1", "--adam-beta2", "--adam-epsilon", "--max-grad-norm", "--momentum",
     "--precision", "--schedule", "--weight-decay"});

// Spelt out, so that the checksum does not depend on the order of the enum.
std::string_view stored_name(Activation activation) {
  switch (activation) {
    case Activation::relu:
      return "relu";
    case Activation::gelu:
      return "gelu";
    case Activation::gelu_tanh:
      return "gelu_tanh";
    case Activation::silu:
      return "silu";
    case Activation::none:
      break;
  }
  return "none";
}

// Rounded to 12 significant bits, since the last ones may depend on the host's libm.
uint32_t leading_bits(float value) {
  return (std::bit_cast<uint32_t>(value) + 0x800U) >> 12U;
}

// What config.json decides, and the parameters' shapes do not show.
std::string describe_computation(const ModelSpec& spec) {
  std::string text = fmt::format("{};", leading_bits(spec.final_norm.epsilon));
  for (const LayerSpec& layer : spec.layers) {
    const auto& attention = std::get<AttentionSpec>(layer.mixer);
    text += fmt::format("{} {} {} {} {} {} {};", leading_bits(layer.mixer_norm.epsilon),
                        attention.query_heads, attention.kv_heads, leading_bits(attention.scale),
                        attention.window, leading_bits(layer.mlp_norm.epsilon),
                        stored_name(std::get<DenseMlpSpec>(layer.mlp).activation));
  }
  for (const RopeSpec& rope : spec.ropes) {
    for (const float frequency : rope.frequencies) {
      text += fmt::format("{} ", leading_bits(frequency));
    }
    text += fmt::format("{};", leading_bits(rope.scale));
  }
  return text;
}

// The first row of each parameter tells models apart, wherever their folders are.
std::string describe_model(const ModelSpec& spec, const ParameterSource& base) {
  uint64_t checksum = 0;
  const auto add = [&](std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) {
      checksum = (checksum ^ std::to_integer<uint64_t>(byte)) * 0x100000001B3U;
    }
  };
  const std::string computation = describe_computation(spec);
  add(std::as_bytes(std::span(computation)));
  int64_t count = 0;
  for (const Parameter& parameter : spec.parameters) {
    std::vector<std::byte> row(parameter.columns * size_of(base.dtype(parameter)));
    base.read_rows(parameter, {0, 1}, row);
    add(row);
    count += parameter.rows * parameter.columns;
  }
  return fmt::format("{} with {} parameters, checksum {:016x}", spec.family, count, checksum);
}

std::string_view other_causes(std::string_view flag) {
  if (flag == "--data") return ", which --max-length and --chat-template change too";
  return flag == "--model" ? ", which covers its weights and its config.json" : "";
}

std::string on_or_off(bool flag) {
  return flag ? "on" : "off";
}

std::string describe_targets(const ModelSpec& spec, const LoraSettings& lora) {
  const std::vector<LoraModule> modules = find_lora_modules(spec, lora);
  std::vector<std::string> names;
  for (const LoraModule& module : modules) {
    const std::string name = module.name.substr(module.name.rfind('.') + 1);
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  std::string text = fmt::format("{} modules:", modules.size());
  for (const std::string& name : names) {
    text += ' ' + name;
  }
  return text;
}

}  // namespace

RunIdentity identify_run(const TrainSettings& settings, const ModelSpec& spec,
                         const ParameterSource& base, const Corpus& data) {
  const OptimizerSettings& optimizer = settings.optimizer;
  const bool has_momentum = optimizer.kind == OptimizerKind::sgd && optimizer.momentum != 0;
  const std::optional<LoraSettings>& lora = settings.lora;
  return {
      {"--model", describe_model(spec, base)},
      {"--data", data.fingerprint()},
      {"--batch-size", fmt::to_string(settings.batches.batch_size)},
      {"--seed", fmt::to_string(settings.batches.seed)},
      {"--no-shuffle", on_or_off(!settings.batches.shuffle)},
      {"--pack", settings.batches.pack ? fmt::format("to {} tokens", data.max_length()) : "off"},
      {"--lora-rank", lora ? fmt::to_string(lora->rank) : "off"},
      {"--lora-alpha", lora ? fmt::to_string(lora->alpha) : "off"},
      {"--lora-targets", lora ? describe_targets(spec, *lora) : "off"},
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

std::vector<std::string> compare_runs(const RunIdentity& saved, const RunIdentity& present) {
  std::vector<std::string> notices;
  std::string conflicts;
  for (const auto& [flag, value] : present) {
    const auto found = saved.find(flag);
    if (found == saved.end() || found->second == value) continue;
    const std::string change =
        fmt::format("{} was ({}) and is now ({})", flag, printable(found->second), value);
    if (std::ranges::find(adjustable, flag) != adjustable.end()) {
      notices.push_back(change);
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
