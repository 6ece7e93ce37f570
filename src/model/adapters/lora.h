// Low-rank adapters as PEFT defines them: a module's weight acts as weight + scale * B * A.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"

namespace shardlm {

struct LoraSettings {
  int64_t rank = 0;
  double alpha = 0;
  // Ends of modules' names, such as "q_proj". Empty: every projection inside the layers, the
  // experts' too, but no router.
  std::vector<std::string> targets;
  // Likewise of the modules that are trained whole: PEFT's modules_to_save.
  std::vector<std::string> saved_modules;
  // The folder of an adapter to go on training. Its config then decides all of the above.
  std::optional<std::filesystem::path> start;

  double scale() const { return alpha / static_cast<double>(rank); }
};

struct LoraModule {
  // The weight's name without ".weight". An expert's gate and up are EXPERT.gate_up_proj.
  std::string name;
  // [rank, inputs] and [outputs, rank], named NAME.lora_A.weight and NAME.lora_B.weight.
  Parameter a;
  Parameter b;
  // The first parameter that it adapts. Its outputs run on through those that are stacked after
  // that one: the slices of a fused tensor, or an expert's up after its gate.
  ParameterId weight = 0;
  float scale = 1;
  // On an embedding, where `a` is [vocabulary, rank] and `b` is [hidden, rank]. The term is
  // scale * b * a[id], which the embedding's scale multiplies too, and the row of the padding id
  // gets no gradient. A tied head has the same `weight`, and only this tells the two apart.
  bool is_lookup = false;
  // One expert's part of the two tensors that PEFT has for the weight's StackedPlace.
  bool is_stacked = false;

  int64_t rank() const { return b.columns; }
  void set_rank(int64_t rank);
};

// What an adapter trains. Both lists are in the order of the spec's parameters.
struct AdapterPlan {
  std::vector<LoraModule> modules;
  // Trained whole. None has a module, unless it is a tied matrix.
  std::vector<ParameterId> saved;
};

// PEFT's files, and what it puts before the name of each tensor.
constexpr std::string_view adapter_config_name = "adapter_config.json";
constexpr std::string_view adapter_weights_name = "adapter_model.safetensors";
constexpr std::string_view adapter_tensor_prefix = "base_model.model.";

// The adapter of that rank for the module which holds `weight`, as a projection or as a table to
// look rows up in. Only the names and the shapes are set.
LoraModule lora_module_of(const Parameter& weight, int64_t rank);
LoraModule lookup_module_of(const Parameter& table, int64_t rank);
// One of those two, as an attached adapter has it. Its factors' names are no other adapter's.
LoraModule attached_module_of(const Parameter& weight, AdapterId adapter, bool is_lookup);

// All that an adapter may have, with no rank yet. An expert's matrices are there both stacked and
// each by itself, as PEFT had them before transformers stacked the experts.
std::vector<LoraModule> list_lora_modules(const ModelSpec& spec);

// Whether `target` is the module's name, or its last parts.
bool names_module(std::string_view target, std::string_view module);

// The outermost module around that tensor which one of the targets names. Empty if there is none.
std::string_view find_named_owner(const std::vector<std::string>& targets, std::string_view tensor);

// The name that transformers has for the tensor which holds the parameter.
const std::string& tensor_name_of(const Parameter& parameter);

// "q_proj" of "model.layers.0.self_attn.q_proj", and what comes before that, without the dot.
std::string_view last_part_of(std::string_view name);
std::string owner_of(std::string_view name);

// The last parts of the modules' names, each once: "q_proj", "k_proj" and so on.
std::vector<std::string> module_kinds(const std::vector<LoraModule>& modules);

bool is_router(const ModelSpec& spec, ParameterId weight);

// Gives a tied head a parameter of its own, after all others.
void untie_head(ModelSpec& spec);

// Changes the spec as the adapter changes the model. PEFT's copy of an embedding or a head unties
// the two, and an adapter to start from may have another vocabulary. Doing it twice does no harm.
// base_for_adapter() does this too, and gives the parameters to go with it.
void fit_to_adapter(ModelSpec& spec, const LoraSettings& settings);

// Of a spec that has been fitted. Throws InputError for a name that is no module's, and for an
// adapter to start from that cannot be trained. It reads that adapter's header each time.
AdapterPlan plan_adapter(const ModelSpec& spec, const LoraSettings& settings);

}  // namespace shardlm
