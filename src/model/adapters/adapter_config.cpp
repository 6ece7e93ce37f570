#include "model/adapters/adapter_config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>
#include <string_view>
#include <system_error>

#include "base/error.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

constexpr Limits<int64_t> rank_limits{1, 65536};
constexpr Limits<double> alpha_limits{-1e9, 1e9};
// The library's compiler recurses.
constexpr size_t max_pattern_bytes = 1000;

constexpr std::string_view unsupported =
    "that is not supported; merge the adapter with PEFT, and give the result as --model";

// Each has no effect when it is false or empty.
constexpr auto unsupported_unless_off = std::to_array<std::string_view>({
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "trainable_token_indices",
});

void refuse_unsupported(const JsonObject& config, const Json& members) {
  if (config.get<std::string>("peft_type") != "LORA") {
    config.refuse("peft_type", "only LORA is supported");
  }
  if (config.find<std::string>("task_type").value_or("CAUSAL_LM") != "CAUSAL_LM") {
    config.refuse("task_type", "only CAUSAL_LM is supported");
  }
  for (const std::string_view key : unsupported_unless_off) {
    if (config.is_set(key)) config.refuse(key, unsupported);
  }
  for (const auto& [key, value] : members.items()) {
    // PEFT names each variant of LoRA so, as with use_qalora.
    const bool is_variant = key.starts_with("use_") && key != "use_rslora" && key != "use_dora";
    if (is_variant && config.is_set(key)) config.refuse(key, unsupported);

    // With the others, such as pissa, PEFT rewrites the model's own weights as it loads.
    const bool keeps_weights = !value.is_string() || value == "gaussian" || value == "eva" ||
                               value == "nora" || value == "orthogonal";
    if (key == "init_lora_weights" && !keeps_weights) config.refuse(key, unsupported);
  }
}

// The key is a regular expression for the last parts of a module's name.
std::function<bool(const std::string&)> matcher(const JsonObject& patterns,
                                                const std::string& key) {
  if (key.size() > max_pattern_bytes) patterns.fail(key, "is too long for a module's name");
  try {
    return [pattern = std::regex(fmt::format(R"((.*\.)?({}))", key))](const std::string& module) {
      return std::regex_match(module, pattern);
    };
  } catch (const std::regex_error&) {
    patterns.fail(key, "is not a regular expression that shardlm can read");
  }
}

// The numbers that it starts with: 0, 19 and 1 of "0.19.1.dev0".
std::array<int, 3> version_numbers(std::string_view version) {
  std::array<int, 3> numbers{};
  for (int& number : numbers) {
    std::from_chars(version.data(), version.data() + version.size(), number);
    const size_t dot = version.find('.');
    version.remove_prefix(dot == std::string_view::npos ? version.size() : dot + 1);
  }
  return numbers;
}

std::filesystem::path adapter_config_in(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!is_directory(folder, ignored)) {
    throw InputError("{}: is not a folder; an adapter is a folder with {} and {}", folder.string(),
                     adapter_config_name, adapter_weights_name);
  }
  return folder / adapter_config_name;
}

}  // namespace

AdapterConfig::AdapterConfig(const std::filesystem::path& folder) {
  const std::string path = adapter_config_in(folder);
  text_ = read_text_file(path);
  const JsonObject config = JsonObject::parse(text_, path);
  const Json members = parse_json(text_, path);
  refuse_unsupported(config, members);

  settings_.rank = config.find("r", rank_limits).value_or(8);
  settings_.alpha = config.find("lora_alpha", alpha_limits).value_or(8);
  scales_by_root_ = config.find<bool>("use_rslora").value_or(false);
  if (config.is_list("target_modules")) {
    settings_.targets = config.get<std::vector<std::string>>("target_modules");
  }
  const auto names = [&](std::string_view key) {
    return config.find<std::vector<std::string>>(key).value_or(std::vector<std::string>());
  };
  settings_.saved_modules = names("modules_to_save");
  target_parameters_ = names("target_parameters");
  is_dora_ = config.find<bool>("use_dora").value_or(false);
  has_dropout_ = config.is_set("lora_dropout");
  keeps_tying_ = config.find<bool>("ensure_weight_tying").value_or(false);
  predates_stacked_layout_ =
      version_numbers(config.find<std::string>("peft_version").value_or("")) <
      version_numbers(stacked_layout_version);
  skips_some_targets_ = config.has("layers_to_transform") || config.is_set("exclude_modules");

  const auto read_overrides = [&](const char* name, auto limits) {
    std::vector<Override> overrides;
    if (const auto patterns = config.find<JsonObject>(name)) {
      for (const auto& [key, value] : members.at(name).items()) {
        overrides.push_back(
            {matcher(*patterns, key), static_cast<double>(patterns->get(key, limits))});
      }
    }
    return overrides;
  };
  ranks_ = read_overrides("rank_pattern", rank_limits);
  alphas_ = read_overrides("alpha_pattern", alpha_limits);
}

double AdapterConfig::value_for(const std::string& module, const std::vector<Override>& overrides,
                                double fallback) {
  for (const Override& each : overrides) {
    if (each.matches(module)) return each.value;
  }
  return fallback;
}

int64_t AdapterConfig::rank(const std::string& module) const {
  return static_cast<int64_t>(value_for(module, ranks_, static_cast<double>(settings_.rank)));
}

double AdapterConfig::scale(const std::string& module) const {
  const auto divisor = static_cast<double>(rank(module));
  return value_for(module, alphas_, settings_.alpha) /
         (scales_by_root_ ? std::sqrt(divisor) : divisor);
}

std::optional<bool> AdapterConfig::targets(const std::string& module) const {
  const auto names_it = [&](const std::string& target) { return names_module(target, module); };
  const bool is_named = std::ranges::any_of(settings_.targets, names_it);
  if (settings_.targets.empty() || (is_named && skips_some_targets_)) return std::nullopt;
  return is_named;
}

bool AdapterConfig::targets_parameter(const std::string& tensor) const {
  return std::ranges::any_of(target_parameters_,
                             [&](const std::string& each) { return names_module(each, tensor); });
}

std::optional<bool> AdapterConfig::saves(const std::string& tensor) const {
  if (!find_named_owner(settings_.saved_modules, tensor).empty()) return true;
  const auto ends_a_module = [&](const std::string& each) {
    return tensor.find(each + '.') != std::string::npos;
  };
  if (std::ranges::any_of(settings_.saved_modules, ends_a_module)) return std::nullopt;
  return false;
}

std::optional<std::string> find_base_model(const std::filesystem::path& folder) {
  const JsonObject config = JsonObject::read(adapter_config_in(folder));
  constexpr std::string_view key = "base_model_name_or_path";
  if (!config.is_set(key)) return std::nullopt;
  auto name = config.get<std::string>(key);
  std::error_code ignored;
  if (!config.is_set("revision") || std::filesystem::exists(name, ignored)) return name;
  return fmt::format("{}@{}", name, config.get<std::string>("revision"));
}

void refuse_adapter_as_model(const std::filesystem::path& folder) {
  std::error_code ignored;
  const auto has = [&](std::string_view name) { return exists(folder / name, ignored); };
  if (!has(adapter_config_name) || has("model.safetensors") ||
      has("model.safetensors.index.json")) {
    return;
  }
  throw InputError(
      "{0} is an adapter, not a whole model. Give `--model {1} --adapter {0}` to generate or chat, "
      "or to merge, which makes a whole model of them",
      folder.string(), find_base_model(folder).value_or("BASE"));
}

}  // namespace shardlm
