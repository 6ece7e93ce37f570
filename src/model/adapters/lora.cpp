#include "model/adapters/lora.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

bool is_inside_layers(const ModelSpec& spec, ParameterId id) {
  return id != spec.embedding && id != spec.position_embedding && id != spec.head;
}

}  // namespace

LoraModule lora_module_of(const Parameter& weight, int64_t rank) {
  const std::string name = weight.name.substr(0, weight.name.rfind('.'));
  const int64_t outputs = std::max(weight.rows, weight.fused_rows);
  return {.name = name,
          .a = {.name = name + ".lora_A.weight", .rows = rank, .columns = weight.columns},
          .b = {.name = name + ".lora_B.weight", .rows = outputs, .columns = rank}};
}

bool names_module(std::string_view target, std::string_view module) {
  return module == target || module.ends_with(fmt::format(".{}", target));
}

std::vector<std::string> module_kinds(const std::vector<LoraModule>& modules) {
  std::vector<std::string> kinds;
  for (const LoraModule& module : modules) {
    std::string kind = module.name.substr(module.name.rfind('.') + 1);
    if (std::ranges::find(kinds, kind) == kinds.end()) kinds.push_back(std::move(kind));
  }
  return kinds;
}

std::vector<LoraModule> find_lora_modules(const ModelSpec& spec, const LoraSettings& settings) {
  std::vector<LoraModule> modules;
  for (ParameterId id = 0; id < std::ssize(spec.parameters); ++id) {
    const Parameter& weight = spec.parameters[id];
    if (!weight.is_vector && !weight.is_filter && weight.first_row == 0 &&
        is_inside_layers(spec, id)) {
      modules.push_back(lora_module_of(weight, settings.rank));
    }
  }
  if (settings.targets.empty()) return modules;

  for (const std::string& target : settings.targets) {
    const auto is_named = [&](const LoraModule& each) { return names_module(target, each.name); };
    if (std::ranges::none_of(modules, is_named)) {
      throw InputError("--lora-targets: the model's layers have no projection \"{}\"; they have {}",
                       printable(target), fmt::join(module_kinds(modules), ", "));
    }
  }
  std::erase_if(modules, [&](const LoraModule& module) {
    const auto names_it = [&](const std::string& each) { return names_module(each, module.name); };
    return std::ranges::none_of(settings.targets, names_it);
  });
  return modules;
}

}  // namespace shardlm
