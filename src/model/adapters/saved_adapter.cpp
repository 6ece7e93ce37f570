#include "model/adapters/saved_adapter.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "model/families/builder.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

// What an adapter has of the embedding or the head, by the tensors' names.
struct TableTensors {
  std::optional<std::string> trained;
  // PEFT adds the model's own values if the table is a target, or was resized.
  std::optional<std::string> copy;
  bool has_factors = false;
};

// A coded format's rows come ready from a file.
void allow_other_values(Parameter& parameter) {
  if (!parameter.format || !is_coded(*parameter.format)) return;
  parameter.format = WeightFormat::q8;
  parameter.column_order = {};
}

class AdapterReader {
 public:
  AdapterReader(const std::filesystem::path& folder, ModelSpec& spec, AdapterUse use)
      : folder_(folder),
        spec_(spec),
        use_(use),
        config_(folder),
        tensors_(folder),
        adapter_{.config = config_, .names = tensors_.names()} {}

  SavedAdapter read() && {
    if (use_ == AdapterUse::training && config_.is_dora()) {
      refuse_training("use_dora is set, and DoRA's magnitudes have no gradients here");
    }
    read_tables();
    read_saved_modules();
    read_modules();
    for (const std::string& module : spec_.unused_modules) {
      for (const char* part : {".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"}) {
        tensors_.keep(module + part);
      }
    }
    tensors_.check_none_left_over();
    if (adapter_.modules.empty()) {
      throw InputError("{}: the adapter holds no LoRA weights", folder_.string());
    }
    adapter_.untrained = tensors_.kept();
    std::ranges::sort(adapter_.saved);

    std::set<std::string_view> rescaled;
    for (const SavedModule& each : adapter_.modules) {
      if (each.magnitudes) rescaled.insert(spec_.parameters[each.module.weight].name);
    }
    for (Parameter& parameter : spec_.parameters) {
      if (adapter_.replaced.contains(parameter.name) || rescaled.contains(parameter.name)) {
        allow_other_values(parameter);
      }
    }
    return std::move(adapter_);
  }

 private:
  [[noreturn]] void refuse_training(std::string_view reason) const {
    throw InputError(
        "{}: this adapter runs, but cannot be trained: {}. Merge it, and train a new adapter on "
        "the result",
        folder_.string(), reason);
  }

  std::string stored(std::string_view name) const { return tensors_.names().stored(name); }

  bool is_saved(const std::string& tensor) const {
    return config_.saves(stored(tensor)).value_or(tensors_.has(tensor));
  }

  TableTensors find_table(std::string_view weight) {
    const std::string module = owner_of(weight);
    TableTensors table{.has_factors = tensors_.has(module + ".lora_A.weight") ||
                                      tensors_.has(module + ".lora_embedding_A")};
    if (is_saved(module + ".weight")) table.trained = module + ".weight";
    tensors_.drop(module + ".modules_to_save.weight");
    for (const char* suffix : {".weight", ".base_layer.weight", ".original_module.weight"}) {
      if (const std::string name = module + suffix; name != table.trained && tensors_.has(name)) {
        table.copy = name;
      }
    }
    return table;
  }

  void read_tables() {
    const std::string embedding_name = spec_.parameters.at(spec_.embedding).name;
    TableTensors embedding = find_table(embedding_name);
    TableTensors head = find_table(head_name);
    const bool is_tied = spec_.head == spec_.embedding;
    // PEFT knows an embedding by this name alone.
    const bool trains_tied =
        is_tied && config_.keeps_tying() &&
        (head.trained || (embedding.trained && embedding_name.ends_with(".embed_tokens.weight")));
    if (trains_tied) {
      const std::string trained = embedding.trained.value_or(std::string(head_name));
      tensors_.drop(embedding_name);
      tensors_.drop(head_name);
      if (head.copy == head_name) head.copy.reset();
      if (embedding.copy == embedding_name) embedding.copy.reset();
      embedding.trained = head.trained = trained;
    }
    for (const TableTensors* table : {&embedding, &head}) {
      if (table->copy) tensors_.keep(*table->copy);
    }
    // PEFT loads both copies into the one matrix, and the head's last.
    if (is_tied) embedding.copy = head.copy = head.copy ? head.copy : embedding.copy;

    const bool has_factors = embedding.has_factors || head.has_factors;
    if (use_ == AdapterUse::training && is_tied && config_.keeps_tying() && embedding.has_factors &&
        head.has_factors) {
      refuse_training("with ensure_weight_tying, its embedding and its head share their factors");
    }
    const bool changes_matrix = use_ == AdapterUse::merging || config_.is_dora();
    if (embedding.trained != head.trained || (has_factors && changes_matrix)) untie_head(spec_);
    resize_vocabulary(embedding, head);
    replace_table(spec_.embedding, embedding);
    if (spec_.head != spec_.embedding) replace_table(spec_.head, head);
  }

  static const std::optional<std::string>& values_of(const TableTensors& table) {
    return table.trained ? table.trained : table.copy;
  }

  void resize_vocabulary(const TableTensors& embedding, const TableTensors& head) {
    const std::optional<std::string>& name =
        values_of(embedding) ? values_of(embedding) : values_of(head);
    const StoredTensor* tensor = name ? tensors_.find(*name) : nullptr;
    if (tensor == nullptr || tensor->shape.size() != 2 || tensor->shape[1] != spec_.hidden) return;
    const int64_t size =
        std::clamp(tensor->shape[0], vocabulary_limits.least, vocabulary_limits.most);
    if (size > spec_.vocabulary && !(values_of(embedding) && values_of(head))) {
      throw InputError(
          "{}: the adapter's vocabulary has {} tokens and the model's {}, but the adapter lacks "
          "the {}'s rows for the new ones. Give the resized model as --model",
          folder_.string(), size, spec_.vocabulary, values_of(head) ? "embedding" : "head");
    }
    if (spec_.layer_inputs && size > spec_.parameters.at(spec_.layer_inputs->table).rows) {
      throw InputError(
          "{}: the adapter's vocabulary has {} tokens, and the model's per-layer embeddings lack "
          "rows for the new ones. Give the resized model as --model",
          folder_.string(), size);
    }
    spec_.vocabulary = size;
    spec_.parameters.at(spec_.embedding).rows = size;
    spec_.parameters.at(spec_.head).rows = size;
    if (spec_.padding_id >= size) spec_.padding_id.reset();
    if (spec_.bos_id >= size) spec_.bos_id.reset();
  }

  void replace_table(ParameterId id, const TableTensors& table) {
    const std::optional<std::string>& name = values_of(table);
    if (!name) return;
    const Parameter& parameter = spec_.parameters.at(id);
    adapter_.replaced.emplace(parameter.name, tensors_.take(*name, stored_shape(parameter)));
    if (table.trained) adapter_.saved.push_back(id);
  }

  void read_saved_modules() {
    for (ParameterId id = 0; id < std::ssize(spec_.parameters); ++id) {
      if (id == spec_.embedding || id == spec_.head) continue;
      const Parameter& parameter = spec_.parameters[id];
      const bool is_by_itself = !parameter.stacked || tensors_.has(parameter.name);
      if (!is_saved(is_by_itself ? parameter.name : tensor_name_of(parameter))) continue;
      adapter_.saved.push_back(id);
      adapter_.replaced.emplace(parameter.name, is_by_itself
                                                    ? take_whole(parameter)
                                                    : take_expert(parameter, *parameter.stacked));
    }
  }

  StoredMatrix take_whole(const Parameter& parameter) {
    const StoredMatrix matrix = tensors_.take(parameter.name, stored_shape(parameter));
    return parameter.transposed && !parameter.is_vector ? matrix.transposed() : matrix;
  }

  StoredMatrix take_expert(const Parameter& parameter, const StackedPlace& stack) {
    const StoredMatrix expert = tensors_.take(stack.name, stacked_shape(parameter, stack))
                                    .slice_rows(Range{stack.index, stack.index + 1}.scaled(
                                        stack.transposed ? parameter.columns : stack.rows));
    return (stack.transposed ? expert.transposed() : expert)
        .in_order(stack.row_order)
        .slice_rows(shifted({0, parameter.rows}, stack.first_row));
  }

  void read_modules() {
    const std::vector<LoraModule> modules = list_lora_modules(spec_);
    const bool is_swapped = has_swapped_factors(modules);
    for (const LoraModule& module : modules) {
      const Parameter& weight = spec_.parameters[module.weight];
      if (!module.is_stacked) {
        read_module(under_stored_name(module, weight), weight);
      } else if (weight.stacked && is_targeted(*weight.stacked)) {
        read_stacked_module(module, *weight.stacked, is_swapped);
      }
    }
  }

  // An adapter from before transformers renamed the weight has its published name.
  LoraModule under_stored_name(const LoraModule& module, const Parameter& weight) const {
    if (weight.published_name.empty()) return module;
    LoraModule older = lora_module_of(
        {.name = weight.published_name, .rows = weight.rows, .columns = weight.columns}, 0);
    older.weight = module.weight;
    return tensors_.has(older.a.name) ? older : module;
  }

  void read_module(LoraModule module, const Parameter& weight) {
    const bool is_stored = tensors_.has(module.a.name);
    std::string key = stored(module.name);
    if (weight.stacked) {
      // To PEFT, stacked experts are no modules, so a target such as up_proj passes them by.
      if (!is_stored || is_targeted(*weight.stacked)) return;
    }
    if (adapter_.replaced.contains(weight.name) && is_saved(module.name + ".weight")) return;
    if (config_.targets_parameter(key + ".weight")) {
      if (weight.transposed || module.is_lookup) {
        throw InputError("{}: target_parameters names {}.weight, which only target_modules may",
                         folder_.string(), key);
      }
      key += ".weight";
    } else if (config_.keeps_tying() && module.name == owner_of(head_name)) {
      if (!is_stored) return;
    } else if (!config_.targets(key).value_or(is_stored)) {
      return;
    }
    if (use_ == AdapterUse::training && module.weight == spec_.position_embedding) {
      refuse_training("it adapts the position embedding");
    }
    set_size(module, key);
    const StoredMatrix a = take_whole(module.a);
    const StoredMatrix b = take_whole(module.b);
    if (use_ == AdapterUse::training && weight.is_fixed) {
      // With no gradient, PEFT leaves B at zero, so "all-linear" adds nothing here.
      if (std::ranges::any_of(b.read(), [](float value) { return value != 0; })) {
        refuse_training(fmt::format("it changes {}, which gets no gradient", module.name));
      }
      tensors_.keep(module.a.name);
      tensors_.keep(module.b.name);
      return;
    }
    std::optional<StoredMatrix> magnitudes;
    if (config_.is_dora()) {
      const std::string name = module.name + ".lora_magnitude_vector";
      magnitudes =
          tensors_.take(tensors_.has(name + ".weight") ? name + ".weight" : name, {module.b.rows});
    }
    adapter_.modules.push_back({std::move(module), a, b, std::move(magnitudes)});
  }

  void set_size(LoraModule& module, const std::string& key) {
    // A pattern is slow to match, and a stack's experts have one key.
    auto found = sizes_.find(key);
    if (found == sizes_.end()) {
      found =
          sizes_.try_emplace(key, config_.rank(key), static_cast<float>(config_.scale(key))).first;
    }
    module.set_rank(found->second.first);
    module.scale = found->second.second;
  }

  bool is_targeted(const StackedPlace& stack) const {
    return config_.targets_parameter(stored(stack.name));
  }

  std::string factors_name(const StackedPlace& stack) const {
    return stacked_factors_name(
        stack.name, config_.targets_parameter(stored(owner_of(stack.name) + ".down_proj")));
  }

  // Before 0.19.1, PEFT took a stack's rows for its inputs. The shapes show that, unless they are
  // all square. Of a transposed stack, it was right.
  bool has_swapped_factors(const std::vector<LoraModule>& modules) const {
    bool is_transposed = false;
    for (const LoraModule& module : modules) {
      const auto& stack = spec_.parameters[module.weight].stacked;
      if (!module.is_stacked || !stack || !is_targeted(*stack)) continue;
      is_transposed = stack->transposed;
      const StoredTensor* a = tensors_.find(factors_name(*stack) + ".lora_A.weight");
      if (a != nullptr && !a->shape.empty() && module.a.columns != module.b.rows) {
        return a->shape.back() == module.b.rows;
      }
    }
    return !is_transposed && config_.predates_stacked_layout();
  }

  // A has the experts' rows one below another, and B has their columns interleaved.
  void read_stacked_module(LoraModule module, const StackedPlace& stack, bool is_swapped) {
    if (config_.is_dora()) {
      throw InputError("{}: use_dora does not go with target_parameters", folder_.string());
    }
    set_size(module, stored(stack.name));
    const int64_t ranks = stack.count * module.rank();
    const std::string name = factors_name(stack);
    const StoredMatrix a =
        tensors_.take(name + ".lora_A.weight", {ranks, is_swapped ? stack.rows : module.a.columns})
            .slice_rows(Range{stack.index, stack.index + 1}.scaled(module.rank()));
    const StoredMatrix b =
        tensors_.take(name + ".lora_B.weight", {is_swapped ? module.a.columns : stack.rows, ranks})
            .every_column(stack.index, stack.count);
    adapter_.modules.push_back({.module = std::move(module),
                                .a = is_swapped ? b.transposed() : a,
                                .b = (is_swapped ? a.transposed() : b).in_order(stack.row_order)});
  }

  std::filesystem::path folder_;
  ModelSpec& spec_;
  AdapterUse use_;
  AdapterConfig config_;
  AdapterTensors tensors_;
  SavedAdapter adapter_;
  // The rank and the scale, by the name that the config's patterns see.
  std::map<std::string, std::pair<int64_t, float>> sizes_;
};

}  // namespace

AdapterPlan SavedAdapter::plan() const {
  AdapterPlan plan{.saved = saved};
  for (const SavedModule& each : modules) {
    plan.modules.push_back(each.module);
  }
  return plan;
}

void SavedAdapter::check_factors() const {
  for (const SavedModule& each : modules) {
    each.a.read();
    each.b.read();
    if (each.magnitudes) each.magnitudes->read();
  }
}

SavedAdapter open_adapter(const std::filesystem::path& folder, ModelSpec& spec, AdapterUse use) {
  return AdapterReader(folder, spec, use).read();
}

std::string stacked_factors_name(const std::string& stack, bool has_adapted_down) {
  const bool is_inner = has_adapted_down && last_part_of(stack) != "down_proj";
  return owner_of(stack) + (is_inner ? ".base_layer" : "");
}

}  // namespace shardlm
