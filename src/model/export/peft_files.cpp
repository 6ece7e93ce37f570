#include "model/export/peft_files.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <map>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "formats/json/json_object.h"
#include "model/adapters/saved_adapter.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

// By the names of the stacks, each in the order of its experts.
using ExpertModules = std::map<std::string, std::vector<const LoraModule*>>;

ExpertModules group_by_stack(const ModelSpec& spec, const AdapterPlan& plan) {
  ExpertModules stacks;
  for (const LoraModule& module : plan.modules) {
    if (!module.is_stacked) continue;
    stacks[tensor_name_of(spec.parameters[module.weight])].push_back(&module);
  }
  return stacks;
}

void add_stacked_factors(const ModelSpec& spec, const ExpertModules& stacks,
                         std::vector<SavedTensor>& tensors) {
  for (const auto& [stack, experts] : stacks) {
    const std::string name =
        stacked_factors_name(stack, stacks.contains(owner_of(stack) + ".down_proj"));
    const LoraModule& first = *experts.front();
    const int64_t ranks = std::ssize(experts) * first.rank();
    SavedTensor a{.header = {name + ".lora_A.weight", DType::f32, {ranks, first.a.columns}}};
    SavedTensor b{.header = {name + ".lora_B.weight", DType::f32, {first.b.rows, ranks}},
                  .interleaves_columns = true,
                  .row_order = spec.parameters[first.weight].stacked.value().row_order};
    for (const LoraModule* expert : experts) {
      a.parts.push_back(expert->a);
      b.parts.push_back(expert->b);
    }
    tensors.push_back(std::move(a));
    tensors.push_back(std::move(b));
  }
}

// By the text model's own names.
std::vector<SavedTensor> lay_out_trained(const ModelSpec& spec, const AdapterPlan& plan) {
  std::vector<Parameter> plain;
  for (const LoraModule& module : plan.modules) {
    if (!module.is_stacked) plain.insert(plain.end(), {module.a, module.b});
  }
  std::map<std::string, SavedTensor> saved_stacks;
  for (const ParameterId id : plan.saved) {
    const Parameter& parameter = spec.parameters[id];
    if (const auto& stack = parameter.stacked) {
      SavedTensor& tensor = saved_stacks[stack->name];
      tensor.header = {stack->name, DType::f32, stacked_shape(parameter, *stack)};
      tensor.is_stack = true;
      tensor.parts.push_back(parameter);
    } else {
      plain.push_back(parameter);
    }
  }

  std::vector<SavedTensor> tensors = lay_out_tensors(plain, DType::f32);
  add_stacked_factors(spec, group_by_stack(spec, plan), tensors);
  for (auto& [name, tensor] : saved_stacks) {
    tensors.push_back(std::move(tensor));
  }
  // PEFT asks for a tied matrix under both names.
  if (spec.head == spec.embedding && std::ranges::count(plan.saved, spec.head) > 0) {
    const Parameter& table = spec.parameters[spec.head];
    tensors.push_back({{std::string(head_name), DType::f32, stored_shape(table)}, {table}});
  }
  return tensors;
}

// On a mixture, PEFT takes these in target_modules for the experts or the router too, and then
// gives the experts' gates and ups twice the rank.
bool is_ambiguous_in_mixture(std::string_view target) {
  constexpr auto kinds = std::to_array<std::string_view>(
      {"gate", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "router", "proj"});
  return std::ranges::count(kinds, last_part_of(target)) > 0;
}

std::vector<std::string> list_target_modules(const ModelSpec& spec, const LoraSettings& lora,
                                             const AdapterPlan& plan) {
  const bool has_experts = spec.has_experts();
  std::vector<std::string> names;
  for (const std::string& target :
       lora.targets.empty() ? module_kinds(plan.modules) : lora.targets) {
    if (!has_experts || !is_ambiguous_in_mixture(target)) {
      names.push_back(target);
      continue;
    }
    for (const LoraModule& module : plan.modules) {
      if (module.is_stacked || is_router(spec, module.weight)) continue;
      if (names_module(target, module.name)) names.push_back(module.name);
    }
  }
  return names;
}

// Stacks and routers are no modules to PEFT.
std::set<std::string> list_target_parameters(const ModelSpec& spec, const AdapterPlan& plan) {
  std::set<std::string> names;
  for (const LoraModule& module : plan.modules) {
    if (module.is_stacked || is_router(spec, module.weight)) {
      names.insert(tensor_name_of(spec.parameters[module.weight]));
    }
  }
  return names;
}

// In full, since versions of PEFT differ in what the end of a name matches.
std::set<std::string> list_saved_modules(const ModelSpec& spec, const LoraSettings& lora,
                                         const AdapterPlan& plan) {
  std::set<std::string> names;
  for (const ParameterId id : plan.saved) {
    names.emplace(find_named_owner(lora.saved_modules, tensor_name_of(spec.parameters[id])));
  }
  return names;
}

Json new_adapter_config(const ModelSpec& spec, const LoraSettings& lora, const AdapterPlan& plan,
                        const TextModelNames& names) {
  const auto stored = [&](const auto& own_names) {
    Json list = Json::array();
    for (const std::string& name : own_names) {
      list.push_back(names.stored(name));
    }
    return list;
  };
  Json config{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"r", lora.rank},
      {"lora_alpha", lora.alpha},
      {"lora_dropout", 0.0},
      {"target_modules", stored(list_target_modules(spec, lora, plan))},
      {"fan_in_fan_out", std::ranges::any_of(spec.parameters, &Parameter::transposed)},
      {"bias", "none"},
      {"inference_mode", true},
  };
  // PEFT declares it an integer, and some readers hold it to that.
  if (const int64_t whole = std::llround(lora.alpha); static_cast<double>(whole) == lora.alpha) {
    config["lora_alpha"] = whole;
  }
  if (const auto parameters = list_target_parameters(spec, plan); !parameters.empty()) {
    config["target_parameters"] = stored(parameters);
  }
  if (!plan.saved.empty()) config["modules_to_save"] = stored(list_saved_modules(spec, lora, plan));
  return config;
}

void add_untrained(const TensorTable& untrained, std::vector<SavedTensor>& tensors) {
  for (const auto& [name, tensor] : untrained) {
    if (!tensor.dtype) {
      throw InputError("{}: {} has type {}, but only F32, F16 and BF16 are supported",
                       tensor.file->path().string(), printable(name), tensor.dtype_name);
    }
    tensors.push_back({.header = {name, *tensor.dtype, tensor.shape}, .original = tensor});
  }
}

}  // namespace

PeftFiles lay_out_peft_files(const ModelSpec& spec, const LoraSettings& lora, bool is_multimodal) {
  std::optional<SavedAdapter> start;
  if (ModelSpec fitted = spec; lora.start) {
    start = open_adapter(*lora.start, fitted, AdapterUse::training);
  }
  const AdapterPlan plan = start ? start->plan() : plan_adapter(spec, lora);
  // transformers can load the text model alone from a Qwen3.5 or a Qwen4, but from no other
  // multimodal one.
  const bool is_nested =
      is_multimodal && !spec.family.starts_with("qwen3_5") && !spec.family.starts_with("qwen4");
  const TextModelNames own_names =
      is_nested ? TextModelNames::nested() : TextModelNames::found_in({});
  const TextModelNames& names = start ? start->names : own_names;

  PeftFiles files{.config = start ? parse_json(start->config.text(), adapter_config_name)
                                  : new_adapter_config(spec, lora, plan, names),
                  .tensors = lay_out_trained(spec, plan)};
  for (SavedTensor& tensor : files.tensors) {
    tensor.header.name = std::string(adapter_tensor_prefix) + names.stored(tensor.header.name);
  }
  if (start) add_untrained(start->untrained, files.tensors);
  // Its towers have projections of the same names.
  if (!start && is_nested) files.config["exclude_modules"] = ".*(audio|vision)_tower.*";
  // Where the shapes are square, only this tells which factor is which.
  if (std::ranges::any_of(plan.modules, &LoraModule::is_stacked)) {
    files.config["peft_version"] = stacked_layout_version;
  }
  return files;
}

}  // namespace shardlm
