#include "model/layers/layer.h"

#include <bit>

namespace shardlm {

Value Branch::add_output(Pass& pass, const Value& value, const Split& columns,
                         const Projection& projection) const {
  const Value whole = pass.all_gather_input(value, columns, projection);
  const bool has_norm = output_norm.kind != NormKind::none;
  const bool adds_at_once = !has_norm && output_scale == 1;
  const Value output = adds_at_once ? pass.add_linear(residual, whole, projection)
                                    : pass.linear(whole, projection, {});
  pass.all_gather(output, projection.outputs);
  if (adds_at_once) return output;
  return has_norm ? pass.add_normalized(residual, output, output_norm)
                  : pass.add_scaled(residual, output, output_scale);
}

Range groups_of(Range heads, int64_t group_size) {
  if (heads.empty()) return {};
  return {heads.begin / group_size, divide_up(heads.end, group_size)};
}

// Spelt out, so that the checksum does not depend on the order of the enum.
std::string_view checksum_name(Activation activation) {
  switch (activation) {
    case Activation::relu:
      return "relu";
    case Activation::gelu:
      return "gelu";
    case Activation::gelu_tanh:
      return "gelu_tanh";
    case Activation::silu:
      return "silu";
    case Activation::clamped_silu:
      return "clamped_silu";
    case Activation::sigmoid:
      return "sigmoid";
    case Activation::root_sigmoid:
      return "root_sigmoid";
    case Activation::none:
      break;
  }
  return "none";
}

// Rounded to 12 significant bits, since the last ones may depend on the host's libm.
uint32_t leading_bits(float value) {
  return (std::bit_cast<uint32_t>(value) + 0x800U) >> 12U;
}

}  // namespace shardlm
