#include "model/adapters/lora.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "formats/json/json_object.h"
#include "model/adapters/saved_adapter.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

LoraModule stacked_module_of(const Parameter& weight, const StackedPlace& stack) {
  const std::string name =
      fmt::format("{}.{}.{}.weight", owner_of(stack.name), stack.index, last_part_of(stack.name));
  LoraModule module =
      lora_module_of({.name = name, .rows = stack.rows, .columns = weight.columns}, 0);
  module.is_stacked = true;
  return module;
}

// Those of list_lora_modules() that a new adapter may have.
std::vector<LoraModule> list_trainable_modules(const ModelSpec& spec) {
  std::vector<LoraModule> modules = list_lora_modules(spec);
  std::erase_if(modules, [&](const LoraModule& module) {
    return module.weight == spec.position_embedding || spec.parameters[module.weight].is_fixed ||
           (spec.parameters[module.weight].stacked && !module.is_stacked);
  });
  return modules;
}

// The names by which a target may choose the module. Those who name the seven projections of a
// dense layer expect the experts' too.
std::vector<std::string> names_of(const ModelSpec& spec, const LoraModule& module) {
  if (!module.is_stacked) return {module.name};
  const std::string& stack = tensor_name_of(spec.parameters[module.weight]);
  if (last_part_of(stack) != "gate_up_proj") return {stack};
  return {stack, owner_of(stack) + ".gate_proj", owner_of(stack) + ".up_proj"};
}

bool is_targeted(const ModelSpec& spec, const LoraModule& module,
                 const std::vector<std::string>& targets) {
  if (targets.empty()) {
    return module.weight != spec.embedding && module.weight != spec.head &&
           !is_router(spec, module.weight);
  }
  const auto is_named = [&](const std::string& name) {
    return std::ranges::any_of(targets,
                               [&](const std::string& each) { return names_module(each, name); });
  };
  const std::vector<std::string> names = names_of(spec, module);
  if (is_named(names.front())) return true;
  const auto halves = std::ranges::count_if(names, is_named);
  if (halves == 1) {
    throw InputError(
        "--lora-targets: an expert's gate_proj and up_proj share an adapter in PEFT; name both, or "
        "gate_up_proj");
  }
  return halves > 0;
}

std::vector<LoraModule> choose_modules(const ModelSpec& spec, const LoraSettings& settings) {
  std::vector<LoraModule> modules = list_trainable_modules(spec);
  for (const std::string& target : settings.targets) {
    const auto is_named = [&](const LoraModule& module) {
      return std::ranges::any_of(names_of(spec, module), [&](const std::string& name) {
        return names_module(target, name);
      });
    };
    if (std::ranges::any_of(modules, is_named)) continue;
    const auto is_fixed_and_named = [&](const Parameter& weight) {
      return weight.is_fixed && !weight.is_vector && names_module(target, owner_of(weight.name));
    };
    if (std::ranges::any_of(spec.parameters, is_fixed_and_named)) {
      throw InputError("--lora-targets: \"{}\" gets no gradient, so its adapter would never change",
                       printable(target));
    }
    throw InputError("--lora-targets: the model has no module \"{}\" to adapt; it has {}",
                     printable(target), fmt::join(module_kinds(modules), ", "));
  }
  std::erase_if(modules, [&](const LoraModule& module) {
    const std::string tensor = names_of(spec, module).front() + ".weight";
    return !is_targeted(spec, module, settings.targets) ||
           !find_named_owner(settings.saved_modules, tensor).empty();
  });
  if (modules.empty()) {
    throw InputError("--lora-save-modules trains every target whole, and leaves none to adapt");
  }
  for (LoraModule& module : modules) {
    module.set_rank(settings.rank);
    module.scale = static_cast<float>(settings.scale());
  }
  return modules;
}

std::vector<ParameterId> choose_saved(const ModelSpec& spec,
                                      const std::vector<std::string>& targets) {
  const auto find_named = [&](const std::vector<std::string>& names) {
    std::vector<ParameterId> found;
    for (ParameterId id = 0; id < std::ssize(spec.parameters); ++id) {
      if (!find_named_owner(names, tensor_name_of(spec.parameters[id])).empty()) {
        found.push_back(id);
      }
    }
    return found;
  };
  for (const std::string& target : targets) {
    const std::vector<ParameterId> named = find_named({target});
    const auto is_fixed = [&](ParameterId id) { return spec.parameters[id].is_fixed; };
    if (!named.empty() && std::ranges::all_of(named, is_fixed)) {
      throw InputError("--lora-save-modules: nothing in \"{}\" has a gradient", printable(target));
    }
    if (!named.empty()) continue;
    const NormSpec& last_norm = spec.final_mix ? spec.final_mix->norm : spec.final_norm;
    throw InputError(
        "--lora-save-modules: the model has no module \"{}\"; name one such as {}, {} or {}{}",
        printable(target), last_part_of(owner_of(spec.parameters[spec.embedding].name)),
        last_part_of(owner_of(spec.parameters[last_norm.weight.value_or(0)].name)),
        owner_of(head_name),
        spec.has_experts() ? ". A layer's experts are one module, \"experts\"" : "");
  }
  return find_named(targets);
}

}  // namespace

void LoraModule::set_rank(int64_t rank) {
  (is_lookup ? a.columns : a.rows) = rank;
  b.columns = rank;
}

LoraModule lora_module_of(const Parameter& weight, int64_t rank) {
  const std::string name = owner_of(weight.name);
  const int64_t outputs = std::max(weight.rows, weight.fused_rows);
  return {.name = name,
          .a = {.name = name + ".lora_A.weight", .rows = rank, .columns = weight.columns},
          .b = {.name = name + ".lora_B.weight", .rows = outputs, .columns = rank}};
}

LoraModule lookup_module_of(const Parameter& table, int64_t rank) {
  const std::string name = owner_of(table.name);
  return {.name = name,
          .a = {.name = name + ".lora_embedding_A",
                .rows = table.rows,
                .columns = rank,
                .transposed = true},
          .b = {.name = name + ".lora_embedding_B", .rows = table.columns, .columns = rank},
          .is_lookup = true};
}

std::vector<LoraModule> list_lora_modules(const ModelSpec& spec) {
  std::vector<LoraModule> modules;
  for (ParameterId id = 0; id < std::ssize(spec.parameters); ++id) {
    const Parameter& weight = spec.parameters[id];
    if (weight.is_vector || weight.is_filter || weight.is_table || weight.first_row > 0) continue;
    const auto add = [&](LoraModule module) {
      module.weight = id;
      modules.push_back(std::move(module));
    };
    if (weight.stacked && weight.stacked->first_row == 0) {
      add(stacked_module_of(weight, *weight.stacked));
    }
    const bool is_table = id == spec.embedding || id == spec.position_embedding;
    add(is_table ? lookup_module_of(weight, 0) : lora_module_of(weight, 0));
    if (is_table && id == spec.head) {
      add(lora_module_of(
          {.name = std::string(head_name), .rows = weight.rows, .columns = weight.columns}, 0));
    }
  }
  return modules;
}

bool names_module(std::string_view target, std::string_view module) {
  if (!module.ends_with(target)) return false;
  module.remove_suffix(target.size());
  return module.empty() || module.ends_with('.');
}

std::string_view find_named_owner(const std::vector<std::string>& targets,
                                  std::string_view tensor) {
  for (size_t dot = tensor.find('.'); dot != std::string_view::npos;
       dot = tensor.find('.', dot + 1)) {
    const std::string_view module = tensor.substr(0, dot);
    const auto names_it = [&](const std::string& target) { return names_module(target, module); };
    if (std::ranges::any_of(targets, names_it)) return module;
  }
  return {};
}

const std::string& tensor_name_of(const Parameter& parameter) {
  return parameter.stacked ? parameter.stacked->name : parameter.name;
}

std::string_view last_part_of(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

std::string owner_of(std::string_view name) {
  return std::string(name.substr(0, name.rfind('.')));
}

std::vector<std::string> module_kinds(const std::vector<LoraModule>& modules) {
  std::vector<std::string> kinds;
  for (const LoraModule& module : modules) {
    const std::string_view kind = last_part_of(module.name);
    if (std::ranges::find(kinds, kind) == kinds.end()) kinds.emplace_back(kind);
  }
  return kinds;
}

bool is_router(const ModelSpec& spec, ParameterId weight) {
  return std::ranges::any_of(spec.layers, [&](const LayerSpec& layer) {
    const auto* experts = layer.experts();
    return experts != nullptr && experts->router.weight == weight;
  });
}

LoraModule attached_module_of(const Parameter& weight, AdapterId adapter, bool is_lookup) {
  const AttachedFactors factors = weight.factors_of(adapter);
  LoraModule module = is_lookup ? lookup_module_of(weight, factors.lookup_rank)
                                : lora_module_of(weight, factors.rank);
  for (Parameter* factor : {&module.a, &module.b}) {
    factor->name += fmt::format("#{}", adapter);
  }
  return module;
}

void untie_head(ModelSpec& spec) {
  if (spec.head != spec.embedding) return;
  Parameter head = spec.parameters.at(spec.embedding);
  head.name = head_name;
  spec.head = static_cast<ParameterId>(spec.parameters.size());
  spec.parameters.push_back(std::move(head));
}

void fit_to_adapter(ModelSpec& spec, const LoraSettings& settings) {
  if (settings.start) {
    open_adapter(*settings.start, spec, AdapterUse::training);
    return;
  }
  const auto is_saved = [&](std::string_view tensor) {
    return !find_named_owner(settings.saved_modules, tensor).empty();
  };
  if (is_saved(head_name) || is_saved(spec.parameters.at(spec.embedding).name)) untie_head(spec);
}

AdapterPlan plan_adapter(const ModelSpec& spec, const LoraSettings& settings) {
  if (!settings.start) {
    return {choose_modules(spec, settings), choose_saved(spec, settings.saved_modules)};
  }
  ModelSpec fitted = spec;
  const SavedAdapter adapter = open_adapter(*settings.start, fitted, AdapterUse::training);
  invariant(fitted.head == spec.head && fitted.vocabulary == spec.vocabulary,
            "the spec has been fitted to the adapter");
  return adapter.plan();
}

}  // namespace shardlm
