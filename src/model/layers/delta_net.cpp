#include "model/layers/delta_net.h"

#include <fmt/format.h>
#include <array>

namespace shardlm {
namespace {

// Slices of a matrix that has `group_rows` for each group of heads.
struct GroupedRows {
  ProjectionSpec projection;
  int64_t group_rows = 0;
  std::vector<ProjectionRows> slices;

  // Within a group's rows, those of its heads start at `first_row`.
  void add(Range heads, int64_t group_size, int64_t head_rows, int64_t first_row) {
    if (heads.empty()) slices.push_back({projection, {}});
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const int64_t start = (head / group_size * group_rows) + (head % group_size * head_rows);
      slices.push_back({projection, shifted({0, head_rows}, start + first_row)});
    }
  }
};

std::vector<ProjectionRows> fused_inputs(const DeltaNetSpec& net, Range keys, Range values) {
  const int64_t group_size = net.value_heads / net.key_heads;
  const int64_t value_rows = group_size * net.value_dim;
  GroupedRows rows{net.qkv, 2 * (net.key_dim + value_rows)};
  rows.add(keys, 1, net.key_dim, 0);
  rows.add(keys, 1, net.key_dim, net.key_dim);
  rows.add(values, group_size, net.value_dim, 2 * net.key_dim);
  rows.add(values, group_size, net.value_dim, (2 * net.key_dim) + value_rows);
  return rows.slices;
}

std::vector<ProjectionRows> fused_controls(const DeltaNetSpec& net, Range values) {
  const int64_t group_size = net.value_heads / net.key_heads;
  GroupedRows rows{net.strength, 2 * group_size};
  rows.add(values, group_size, 1, 0);
  rows.add(values, group_size, 1, group_size);
  return rows.slices;
}

}  // namespace

Value DeltaNetWeights::forward(Pass& pass, const Branch& branch) const {
  pass.begin_part("DeltaNet");
  const int64_t group_size = spec.value_heads / spec.key_heads;
  const Value projected = pass.linear(branch.input, inputs, {branch.input_norm});
  const Value steering = pass.linear(branch.input, controls, {branch.input_norm});
  const DeltaRule rule{.filters = filters,
                       .activation = spec.activation,
                       .gate_activation = spec.gate_activation,
                       .log_rates = log_rates,
                       .step_biases = step_biases,
                       .group_size = group_size,
                       .group_offset = value_heads.begin % group_size,
                       .norm = norm,
                       .states = {state().recurrent}};
  const Value heads = pass.delta_rule(projected, steering, rule, branch.layer, outputs);
  return branch.add_output(pass, heads, outputs, output);
}

DeltaNetWeights DeltaNetSpec::arrange(const Arranger& arranger) const {
  const Split heads = arranger.partition().of_heads(value_heads);
  const Range own_values = arranger.own(heads);
  const Range own_keys = groups_of(own_values, value_heads / key_heads);
  const Range keys = own_keys.scaled(key_dim);
  const Range values = own_values.scaled(value_dim);
  const int64_t key_width = key_heads * key_dim;
  const std::array channels{keys, shifted(keys, key_width), shifted(values, 2 * key_width)};
  std::vector<ProjectionRows> inputs{
      {qkv, channels[0]}, {qkv, channels[1]}, {qkv, channels[2]}, {gate, values}};
  std::vector<ProjectionRows> controls{{strength, own_values}, {step, own_values}};
  if (is_fused_by_key_head) {
    inputs = fused_inputs(*this, own_keys, own_values);
    controls = fused_controls(*this, own_values);
  }
  return {.spec = *this,
          .outputs = heads.scaled(value_dim),
          .value_heads = own_values,
          .key_heads = own_keys,
          .inputs = arranger.stack(inputs),
          .controls = arranger.stack(controls),
          .taps = arranger.columns_of(filters),
          .filters = arranger.placer().place_rows(filters, channels),
          .log_rates = arranger.placer().place_rows(log_rates, std::array{own_values}),
          .step_biases = arranger.placer().place_rows(step_biases, std::array{own_values}),
          .norm = arranger.norm(norm),
          .output = arranger.cut({output})};
}

std::string DeltaNetSpec::describe() const {
  return fmt::format("delta {} {} {}{}", key_heads, value_heads, checksum_name(activation),
                     gate_activation == Activation::silu ? "" : checksum_name(gate_activation));
}

}  // namespace shardlm
