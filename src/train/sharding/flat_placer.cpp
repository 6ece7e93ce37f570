#include "train/sharding/flat_placer.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace shardlm {
namespace {

// `more` lies right after `tensor`, which may be none.
void extend(Tensor& tensor, const Tensor& more, int64_t Tensor::* extent) {
  if (tensor.empty()) {
    tensor = more;
    return;
  }
  tensor.*extent += more.*extent;
  tensor.stride = tensor.columns;
}

// Biases stay in the flat buffers, beside matrices that are packed.
std::vector<ProjectionRows> without_biases(std::span<const ProjectionRows> parts) {
  std::vector<ProjectionRows> weights(parts.begin(), parts.end());
  for (ProjectionRows& part : weights) {
    part.projection.bias.reset();
  }
  return weights;
}

}  // namespace

ParameterRoles::ParameterRoles(const ModelSpec& spec, WeightFormat precision,
                               std::optional<WeightFormat> base_format,
                               const std::optional<AdapterPlan>& adapter)
    : spec_(spec),
      precision_(precision),
      base_format_(base_format),
      has_adapter_(adapter.has_value()) {
  if (!adapter) return;
  saved_.insert(adapter->saved.begin(), adapter->saved.end());
  for (const LoraModule& module : adapter->modules) {
    modules_.emplace(std::pair(module.weight, module.is_lookup), &module);
  }
}

bool ParameterRoles::is_quantized(ParameterId matrix) const {
  return base_format_ && !is_trained(matrix) &&
         shardlm::is_quantized(format_in_model(spec_, *base_format_, matrix));
}

const LoraModule* ParameterRoles::adapter_of(ParameterId weight, bool is_lookup) const {
  const auto found = modules_.find({weight, is_lookup});
  return found == modules_.end() ? nullptr : found->second;
}

FlatPlacer::FlatPlacer(const ParameterRoles& roles, Unit<FlatShape>& shapes,
                       Unit<std::byte*> addresses)
    : roles_(roles),
      shapes_(shapes),
      addresses_(addresses),
      quantized_memory_(addresses.quantized),
      packer_(ungated_placer(roles.spec(), roles.base_format(), quantized_memory_, quantized_)) {}

Projection FlatPlacer::stack(std::span<const ProjectionRows> slices, bool gated) {
  // A parameter lies whole and in its own order, whichever of its rows the slices take first.
  Projection stacked{.training = {.gated = gated}};
  std::vector<ProjectionRows> parts;
  std::vector<Range>& order = stacked.training.output_order;
  for (const auto& [projection, rows] : slices) {
    int64_t first = 0;
    auto part = parts.begin();
    for (; part != parts.end() && part->projection.weight != projection.weight; ++part) {
      first += part->rows.size();
    }
    if (part == parts.end())
      parts.push_back({projection, {0, parameter_of(projection.weight).rows}});
    if (order.empty() || order.back().end != first + rows.begin)
      order.push_back(shifted(rows, first));
    order.back().end = first + rows.end;
  }
  if (order.size() == 1) order.clear();

  const auto differ = [&](const auto& one, const auto& next) { return !are_alike(one, next); };
  for (std::span rest = parts; !rest.empty();) {
    const auto last = std::ranges::adjacent_find(rest, differ);
    const std::span run = last == rest.end() ? rest : std::span(rest.begin(), last + 1);
    if (roles_.is_quantized(run.front().projection.weight)) {
      add_quantized(run, stacked);
    } else {
      add_plain(run, stacked);
    }
    rest = rest.subspan(run.size());
  }
  const ParameterId first = parts.front().projection.weight;
  if (first != roles_.spec().embedding && first != roles_.spec().head) {
    adapt(parts, /*is_lookup=*/false, stacked);
  }
  return stacked;
}

std::vector<Projection> FlatPlacer::stack_pairs(std::span<const ProjectionRows> slices) {
  // The packer gives them all one set of column scales.
  const bool are_quantized = std::ranges::all_of(slices, [&](const ProjectionRows& slice) {
    return roles_.is_quantized(slice.projection.weight);
  });
  std::vector<Projection> pairs;
  if (are_quantized) pairs = packer_->stack_pairs(without_biases(slices));
  for (size_t first = 0; first < slices.size(); first += 2) {
    const std::span pair = slices.subspan(first, 2);
    if (!are_quantized) {
      pairs.push_back(stack(pair, /*gated=*/true));
      continue;
    }
    Projection& packed = pairs[first / 2];
    packed.training = {.gated = true};
    const size_t each = pair.size() / packed.matrices.size();
    for (size_t part = 0; part < pair.size(); part += each) {
      packed.training.biases.push_back(place_biases(pair.subspan(part, each)));
    }
    adapt(pair, /*is_lookup=*/false, packed);
  }
  return pairs;
}

void FlatPlacer::adapt_outer(OuterWeights& outer) {
  const ProjectionRows embedding{{.weight = roles_.spec().embedding}, {}};
  const ProjectionRows head{{.weight = roles_.spec().head}, {}};
  adapt({&embedding, 1}, /*is_lookup=*/true, outer.embedding);
  adapt({&head, 1}, /*is_lookup=*/false, outer.head);
}

WeightLayout FlatPlacer::finish() {
  const int64_t words = quantized_memory_.used_bytes() / size_of(DType::i32);
  if (words > 0) shapes_.quantized.append({.name = "quantized matrices", .rows = words});
  return std::move(quantized_);
}

Tensor FlatPlacer::append(const Parameter& parameter, bool is_trained) {
  FlatShape& shape = is_trained ? shapes_.trained : shapes_.frozen;
  std::byte* data = is_trained ? addresses_.trained : addresses_.frozen;
  const DType dtype = activation_dtype(roles_.precision());
  if (data != nullptr) data += shape.size() * size_of(dtype);
  shape.append(parameter);
  return parameter.is_vector ? Tensor::dense(data, dtype, 1, parameter.rows)
                             : Tensor::dense(data, dtype, parameter.rows, parameter.columns);
}

bool FlatPlacer::are_alike(const ProjectionRows& one, const ProjectionRows& other) const {
  const auto role_of = [&](const ProjectionSpec& part) {
    const bool is_packed = roles_.is_quantized(part.weight);
    return std::tuple(roles_.is_trained(part.weight), part.bias.has_value(),
                      part.bias && roles_.is_trained(*part.bias),
                      is_packed ? format_in_model(roles_.spec(), roles_.base_format(), part.weight)
                                : roles_.precision());
  };
  return role_of(one.projection) == role_of(other.projection);
}

void FlatPlacer::add_plain(std::span<const ProjectionRows> parts, Projection& projection) {
  Tensor rows;
  for (const ProjectionRows& part : parts) {
    extend(rows, place(part.projection.weight), &Tensor::rows);
  }
  projection.matrices.push_back({{rows.rows, rows.columns, roles_.precision()}, rows.data});
  projection.training.biases.push_back(place_biases(parts));
}

void FlatPlacer::add_quantized(std::span<const ProjectionRows> parts, Projection& projection) {
  const Projection packed = packer_->stack(without_biases(parts), /*gated=*/false);
  projection.matrices.push_back(packed.matrices.front());
  projection.column_order = packed.column_order;
  projection.training.biases.push_back(place_biases(parts));
}

Tensor FlatPlacer::place_biases(std::span<const ProjectionRows> parts) {
  Tensor biases;
  for (const ProjectionRows& part : parts) {
    if (const auto bias = part.projection.bias) extend(biases, place(*bias), &Tensor::columns);
  }
  return biases;
}

// The As lie together, so that one product serves them all.
void FlatPlacer::adapt(std::span<const ProjectionRows> parts, bool is_lookup,
                       Projection& projection) {
  TrainingParts& training = projection.training;
  for (const ProjectionRows& part : parts) {
    if (const LoraModule* module = roles_.adapter_of(part.projection.weight, is_lookup)) {
      extend(training.a, append(module->a, /*is_trained=*/true), &Tensor::rows);
    }
  }
  Range inputs;
  int64_t first_output = 0;
  for (const ProjectionRows& part : parts) {
    if (const LoraModule* module = roles_.adapter_of(part.projection.weight, is_lookup)) {
      inputs = {inputs.end, inputs.end + module->rank()};
      training.adapters.push_back({append(module->b, /*is_trained=*/true), module->scale, inputs,
                                   shifted({0, module->b.rows}, first_output)});
    }
    first_output += part.rows.size();
  }
}

}  // namespace shardlm
