#include "model/adapters/adapter.h"

#include <functional>
#include <utility>
#include <vector>

#include "model/adapters/adapted_matrix.h"
#include "model/adapters/saved_adapter.h"
#include "model/export/stochastic_rounding.h"
#include "model/parameters/checkpoint.h"
#include "model/parameters/initial_parameters.h"
#include "model/parameters/overlay.h"

namespace shardlm {
namespace {

// A tied model's parameters, for a spec whose head has been untied.
class UntiedParameters final : public ParameterSource {
 public:
  UntiedParameters(std::unique_ptr<ParameterSource> tied, std::string embedding_name)
      : tied_(std::move(tied)), embedding_name_(std::move(embedding_name)) {}

  DType dtype(const Parameter& parameter) const override { return tied_->dtype(own(parameter)); }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    tied_->read_rows(own(parameter), rows, target);
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    tied_->read_coded_rows(own(parameter), rows, target);
  }

 private:
  Parameter own(Parameter parameter) const {
    if (parameter.name == head_name) parameter.name = embedding_name_;
    return parameter;
  }

  std::unique_ptr<ParameterSource> tied_;
  std::string embedding_name_;
};

RowReader stored_reader(StoredMatrix matrix) {
  return [stored = std::move(matrix)](Range rows) { return stored.read_rows(rows); };
}

// `base` was opened when the spec had that head.
std::unique_ptr<ParameterSource> follow_untying(std::unique_ptr<ParameterSource> base,
                                                const ModelSpec& spec, ParameterId head) {
  if (spec.head == head) return base;
  return std::make_unique<UntiedParameters>(std::move(base), spec.parameters.at(head).name);
}

struct AdaptedBase {
  SavedAdapter adapter;
  // With the values that the adapter replaces.
  std::unique_ptr<ParameterSource> parameters;
};

AdaptedBase open_on(std::unique_ptr<ParameterSource> base, ModelSpec& spec,
                    const std::filesystem::path& folder, AdapterUse use) {
  const ParameterId head = spec.head;
  SavedAdapter adapter = open_adapter(folder, spec, use);
  adapter.check_factors();
  RowReaders replaced;
  for (const auto& [name, matrix] : adapter.replaced) {
    replaced.emplace(name, stored_reader(matrix));
  }
  return {std::move(adapter),
          overlay(follow_untying(std::move(base), spec, head), std::move(replaced))};
}

// Calls use(id, module, matrix) for each tensor that a module adapts, with the first parameter of
// it.
template <class Use>
void for_each_matrix(const AdaptedBase& base, const ModelSpec& spec, const Use& use) {
  for (const SavedModule& whole : base.adapter.modules) {
    ParameterId id = whole.module.weight;
    for (Range outputs; outputs.end < whole.b.rows(); ++id) {
      const Parameter& weight = spec.parameters.at(id);
      // A gate's bias lies between it and its values.
      if (weight.is_vector) continue;
      outputs = {outputs.end,
                 outputs.end + (whole.module.is_stacked ? weight.rows : whole.b.rows())};
      SavedModule part = whole;
      part.b = whole.b.slice_rows(outputs);
      use(id, whole.module,
          std::make_shared<const AdaptedMatrix>(weight.name, reader_of(*base.parameters, weight),
                                                std::move(part)));
    }
  }
}

using SharedMatrix = std::shared_ptr<const AdaptedMatrix>;

RowReader matrix_reader(SharedMatrix matrix,
                        std::vector<float> (AdaptedMatrix::*read)(Range) const) {
  return [own = std::move(matrix), read](Range rows) { return ((*own).*read)(rows); };
}

// The nearest bf16 would erase most of a small change.
RowReader rounded_for(const Parameter& parameter, WeightFormat format, RowReader read) {
  if (parameter.is_vector || parameter.is_filter ||
      parameter.format.value_or(format) != WeightFormat::bf16) {
    return read;
  }
  return [name = parameter.name, columns = parameter.columns, exact = std::move(read)](Range rows) {
    std::vector<float> values = exact(rows);
    round_stochastically(name, rows.begin * columns, std::as_writable_bytes(std::span(values)));
    return values;
  };
}

// Enters the factors in the spec, and adds their values to `own`.
void attach_factors(const AdaptedBase& adapted, ModelSpec& spec, AdapterId adapter, RowReaders& own,
                    const std::function<void(ParameterId, const SharedMatrix&)>& on_matrix = {}) {
  spec.adapters.push_back(adapter);
  for_each_matrix(adapted, spec,
                  [&](ParameterId id, const LoraModule& module, const SharedMatrix& matrix) {
                    if (on_matrix) on_matrix(id, matrix);
                    if (id == spec.position_embedding) return;
                    Parameter& weight = spec.parameters[id];
                    AttachedFactors& factors = weight.adapters[adapter];
                    (module.is_lookup ? factors.lookup_rank : factors.rank) = module.rank();
                    factors.shares_a = id != module.weight;
                    const LoraModule names = attached_module_of(weight, adapter, module.is_lookup);
                    own.emplace(names.a.name, matrix_reader(matrix, &AdaptedMatrix::read_a));
                    own.emplace(names.b.name, matrix_reader(matrix, &AdaptedMatrix::read_b));
                  });
  // The other slices of a fused tensor.
  std::map<std::string_view, int64_t> ranks;
  for (Parameter& weight : spec.parameters) {
    if (weight.fused_rows == 0) continue;
    const int64_t rank =
        ranks.try_emplace(weight.name, weight.factors_of(adapter).rank).first->second;
    if (rank > 0) weight.adapters[adapter].rank = rank;
  }
}

bool has_same_values(const StoredMatrix& copy, const RowReader& original) {
  const int64_t piece_rows = divide_up(mebibyte, copy.columns());
  for (int64_t first = 0; first < copy.rows(); first += piece_rows) {
    const Range rows{first, std::min(copy.rows(), first + piece_rows)};
    if (copy.read_rows(rows) != original(rows)) return false;
  }
  return true;
}

// Empty if it changes nothing. `fitted` is what open_adapter() made of the spec.
std::string change_to_base(const SavedAdapter& adapter, const ModelSpec& fitted,
                           const ModelSpec& spec, const ParameterSource& base) {
  if (adapter.config.is_dora()) return "is DoRA, which rescales the base's weights";
  if (!adapter.saved.empty()) {
    return "replaces the base's " + fitted.parameters.at(adapter.saved.front()).name;
  }
  if (fitted.vocabulary != spec.vocabulary) return "resizes the base's vocabulary";
  for (const SavedModule& each : adapter.modules) {
    if (each.module.weight == spec.position_embedding) return "changes the base's positions";
  }
  // PEFT saves a copy of a table that is a target, changed or not.
  for (const Parameter& weight : spec.parameters) {
    const auto copy = adapter.replaced.find(weight.name);
    if (copy != adapter.replaced.end() && !has_same_values(copy->second, reader_of(base, weight))) {
      return "replaces the base's " + weight.name;
    }
  }
  return "";
}

}  // namespace

std::unique_ptr<ParameterSource> attach_adapter(std::unique_ptr<ParameterSource> base,
                                                ModelSpec& spec, WeightFormat format,
                                                const std::filesystem::path& folder) {
  AdaptedBase adapted = open_on(std::move(base), spec, folder, AdapterUse::inference);
  RowReaders own;
  const auto change = [&](const Parameter& weight, RowReader read) {
    own.insert_or_assign(weight.name, rounded_for(weight, format, std::move(read)));
  };
  for (const Parameter& weight : spec.parameters) {
    if (adapted.adapter.replaced.contains(weight.name)) {
      change(weight, reader_of(*adapted.parameters, weight));
    }
  }
  attach_factors(adapted, spec, 0, own, [&](ParameterId id, const SharedMatrix& matrix) {
    if (id == spec.position_embedding) {
      change(spec.parameters[id], matrix_reader(matrix, &AdaptedMatrix::read_merged));
    } else if (adapted.adapter.config.is_dora()) {
      change(spec.parameters[id], matrix_reader(matrix, &AdaptedMatrix::read_weights));
    }
  });
  return overlay(std::move(adapted.parameters), std::move(own));
}

std::unique_ptr<ParameterSource> attach_shared_adapter(std::unique_ptr<ParameterSource> base,
                                                       ModelSpec& spec,
                                                       const std::filesystem::path& folder) {
  ModelSpec fitted = spec;
  AdaptedBase adapted{open_adapter(folder, fitted, AdapterUse::inference), std::move(base)};
  adapted.adapter.check_factors();
  if (const std::string change = change_to_base(adapted.adapter, fitted, spec, *adapted.parameters);
      !change.empty()) {
    throw InputError(
        "{}: this adapter {}, and named adapters share one base. Serve it alone, with --adapter "
        "DIR and no name",
        folder.string(), change);
  }
  RowReaders own;
  attach_factors(adapted, spec, static_cast<AdapterId>(spec.adapters.size() + 1), own);
  return overlay(std::move(adapted.parameters), std::move(own));
}

std::unique_ptr<ParameterSource> merge_adapter(std::unique_ptr<ParameterSource> base,
                                               ModelSpec& spec,
                                               const std::filesystem::path& folder) {
  AdaptedBase adapted = open_on(std::move(base), spec, folder, AdapterUse::merging);
  RowReaders own;
  for_each_matrix(
      adapted, spec, [&](ParameterId id, const LoraModule& /*module*/, const SharedMatrix& matrix) {
        own.emplace(spec.parameters[id].name, matrix_reader(matrix, &AdaptedMatrix::read_merged));
      });
  // A coded format held the base's values alone.
  for (Parameter& weight : spec.parameters) {
    if (own.contains(weight.name) || adapted.adapter.replaced.contains(weight.name)) {
      weight.format.reset();
    }
  }
  return overlay(std::move(adapted.parameters), std::move(own));
}

std::unique_ptr<ParameterSource> base_for_adapter(std::unique_ptr<ParameterSource> base,
                                                  ModelSpec& spec, const LoraSettings& settings) {
  if (settings.start) {
    return open_on(std::move(base), spec, *settings.start, AdapterUse::training).parameters;
  }
  const ParameterId head = spec.head;
  fit_to_adapter(spec, settings);
  return follow_untying(std::move(base), spec, head);
}

std::unique_ptr<ParameterSource> adapter_starting_values(const ParameterSource& base,
                                                         const ModelSpec& spec,
                                                         const LoraSettings& settings,
                                                         uint64_t seed) {
  RowReaders own;
  for (const ParameterId id : plan_adapter(spec, settings).saved) {
    own.emplace(spec.parameters[id].name, reader_of(base, spec.parameters[id]));
  }
  if (ModelSpec fitted = spec; settings.start) {
    const SavedAdapter start = open_adapter(*settings.start, fitted, AdapterUse::training);
    for (const SavedModule& each : start.modules) {
      own.emplace(each.module.a.name, stored_reader(each.a));
      own.emplace(each.module.b.name, stored_reader(each.b));
    }
  }
  return overlay(initial_adapter_parameters(seed), std::move(own));
}

}  // namespace shardlm
