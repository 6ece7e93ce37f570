#include "model/layers/delta_net.h"

#include <fmt/format.h>
#include <array>

namespace shardlm {

Value DeltaNetWeights::forward(Pass& pass, const Branch& branch) const {
  pass.begin_part("DeltaNet");
  const int64_t group_size = spec.value_heads / spec.key_heads;
  const Value projected = pass.linear(branch.residual, inputs, {branch.input_norm});
  const Value steering = pass.linear(branch.residual, controls, {branch.input_norm});
  const DeltaRule rule{.filters = filters,
                       .activation = spec.activation,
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
  return {.spec = *this,
          .outputs = heads.scaled(value_dim),
          .value_heads = own_values,
          .key_heads = own_keys,
          .inputs = arranger.stack(
              {{qkv, channels[0]}, {qkv, channels[1]}, {qkv, channels[2]}, {gate, values}}),
          .controls = arranger.stack({{strength, own_values}, {step, own_values}}),
          .taps = arranger.columns_of(filters),
          .filters = arranger.placer().place_rows(filters, channels),
          .log_rates = arranger.placer().place_rows(log_rates, std::array{own_values}),
          .step_biases = arranger.placer().place_rows(step_biases, std::array{own_values}),
          .norm = arranger.norm(norm),
          .output = arranger.cut({output})};
}

std::string DeltaNetSpec::describe() const {
  return fmt::format("delta {} {} {}", key_heads, value_heads, checksum_name(activation));
}

}  // namespace shardlm
