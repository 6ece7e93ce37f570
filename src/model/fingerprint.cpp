#include "model/fingerprint.h"

#include <fmt/format.h>
#include <bit>
#include <span>
#include <string_view>
#include <vector>

namespace shardlm {
namespace {

// Spelt out, so that the checksum does not depend on the order of the enum.
std::string_view stored_name(Activation activation) {
  switch (activation) {
    case Activation::relu:
      return "relu";
    case Activation::gelu:
      return "gelu";
    case Activation::gelu_tanh:
      return "gelu_tanh";
    case Activation::silu:
      return "silu";
    case Activation::none:
      break;
  }
  return "none";
}

// Rounded to 12 significant bits, since the last ones may depend on the host's libm.
uint32_t leading_bits(float value) {
  return (std::bit_cast<uint32_t>(value) + 0x800U) >> 12U;
}

// What config.json decides, and the parameters' shapes do not show.
std::string describe_computation(const ModelSpec& spec) {
  std::string text = fmt::format("{};", leading_bits(spec.final_norm.epsilon));
  for (const LayerSpec& layer : spec.layers) {
    const auto& attention = std::get<AttentionSpec>(layer.mixer);
    text += fmt::format("{} {} {} {} {} {} {};", leading_bits(layer.mixer_norm.epsilon),
                        attention.query_heads, attention.kv_heads, leading_bits(attention.scale),
                        attention.window, leading_bits(layer.mlp_norm.epsilon),
                        stored_name(std::get<DenseMlpSpec>(layer.mlp).activation));
  }
  for (const RopeSpec& rope : spec.ropes) {
    for (const float frequency : rope.frequencies) {
      text += fmt::format("{} ", leading_bits(frequency));
    }
    text += fmt::format("{};", leading_bits(rope.scale));
  }
  return text;
}

}  // namespace

std::string describe_model(const ModelSpec& spec, const ParameterSource& base) {
  uint64_t checksum = 0;
  const auto add = [&](std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) {
      checksum = (checksum ^ std::to_integer<uint64_t>(byte)) * 0x100000001B3U;
    }
  };
  const std::string computation = describe_computation(spec);
  add(std::as_bytes(std::span(computation)));
  int64_t count = 0;
  for (const Parameter& parameter : spec.parameters) {
    std::vector<std::byte> row(parameter.columns * size_of(base.dtype(parameter)));
    base.read_rows(parameter, {0, 1}, row);
    add(row);
    count += parameter.rows * parameter.columns;
  }
  return fmt::format("{} with {} parameters, checksum {:016x}", spec.family, count, checksum);
}

}  // namespace shardlm
