#include "model/families/delta_net.h"

#include <fmt/format.h>

#include "device/kernels.h"
#include "model/families/builder.h"

namespace shardlm {
namespace {

constexpr Limits<int64_t> dim_limits{1, max_delta_dim};
constexpr Limits<int64_t> tap_limits{1, max_taps};

}  // namespace

DeltaNetSpec add_delta_net(ModelSpec& spec, const JsonObject& config, const std::string& module,
                           bool is_fused_by_key_head) {
  DeltaNetSpec net{
      .key_heads = config.find("linear_num_key_heads", head_limits).value_or(16),
      .value_heads = config.find("linear_num_value_heads", head_limits).value_or(32),
      .key_dim = config.find("linear_key_head_dim", dim_limits).value_or(128),
      .value_dim = config.find("linear_value_head_dim", dim_limits).value_or(128),
      .activation = read_activation(config, "hidden_act", Activation::silu),
      .is_fused_by_key_head = is_fused_by_key_head,
  };
  if (net.value_heads % net.key_heads != 0) {
    config.fail("linear_num_key_heads", fmt::format("is {}, which does not divide {} value heads",
                                                    net.key_heads, net.value_heads));
  }
  const int64_t width = net.value_heads * net.value_dim;
  const int64_t channels = (2 * net.key_heads * net.key_dim) + width;
  const auto input = [&](const char* name, int64_t outputs) {
    return add_linear(spec, module + name, outputs, spec.hidden, /*has_bias=*/false);
  };
  const auto for_each_head = [&](const char* name) {
    return add_parameter(spec, {.name = module + name, .rows = net.value_heads, .is_vector = true});
  };

  net.qkv = is_fused_by_key_head ? input(".in_proj_qkvz", channels + width)
                                 : input(".in_proj_qkv", channels);
  net.filters =
      add_parameter(spec, {.name = module + ".conv1d.weight",
                           .rows = channels,
                           .columns = config.find("linear_conv_kernel_dim", tap_limits).value_or(4),
                           .is_filter = true});
  if (is_fused_by_key_head) {
    net.gate = net.qkv;
    net.step = net.strength = input(".in_proj_ba", 2 * net.value_heads);
  } else {
    net.gate = input(".in_proj_z", width);
    net.strength = input(".in_proj_b", net.value_heads);
    net.step = input(".in_proj_a", net.value_heads);
  }
  // An error in a rate of decay adds up over the whole sequence.
  spec.parameters.at(net.strength.weight).stays_unquantized = true;
  spec.parameters.at(net.step.weight).stays_unquantized = true;
  net.step_biases = for_each_head(".dt_bias");
  net.log_rates = for_each_head(".A_log");
  net.norm = add_norm(spec, module + ".norm", NormKind::rms,
                      config.find("rms_norm_eps", epsilon_limits).value_or(1e-6), net.value_dim);
  net.output = add_linear(spec, module + ".out_proj", spec.hidden, width, /*has_bias=*/false);
  return net;
}

}  // namespace shardlm
