#include "model/families/builder.h"

#include <fmt/format.h>
#include <array>
#include <utility>

#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

// transformers' names. Those that share a value are one formula, written in different ways.
constexpr auto activations = std::to_array<std::pair<std::string_view, Activation>>({
    {"gelu", Activation::gelu},
    {"gelu_python", Activation::gelu},
    {"gelu_accurate", Activation::gelu_tanh},
    {"gelu_fast", Activation::gelu_tanh},
    {"gelu_new", Activation::gelu_tanh},
    {"gelu_python_tanh", Activation::gelu_tanh},
    {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"relu", Activation::relu},
    {"silu", Activation::silu},
    {"swish", Activation::silu},
});

ParameterId add_vector(ModelSpec& spec, std::string name, int64_t size) {
  return add_parameter(spec, {.name = std::move(name), .rows = size, .is_vector = true});
}

}  // namespace

Activation read_activation(const JsonObject& config, std::string_view key, Activation fallback) {
  if (!config.has(key)) return fallback;
  const auto wanted = config.get<std::string>(key);
  for (const auto& [name, activation] : activations) {
    if (name == wanted) return activation;
  }
  config.refuse(key, "the supported activations are gelu, gelu_new, relu, silu and their aliases");
}

int64_t head_dim_from_hidden(const JsonObject& config, std::string_view heads_key, int64_t hidden,
                             int64_t heads) {
  if (hidden % heads != 0) {
    config.refuse(heads_key,
                  fmt::format("{} heads do not divide the hidden size, {}", heads, hidden));
  }
  if (hidden / heads > max_head_dim) {
    config.refuse(heads_key, fmt::format("that makes head_dim {}, and the limit is {}",
                                         hidden / heads, max_head_dim));
  }
  return hidden / heads;
}

ParameterId add_parameter(ModelSpec& spec, Parameter parameter) {
  spec.parameters.push_back(std::move(parameter));
  return static_cast<ParameterId>(spec.parameters.size()) - 1;
}

ParameterId add_matrix(ModelSpec& spec, const std::string& module, int64_t rows, int64_t columns) {
  return add_parameter(spec, {.name = module + ".weight", .rows = rows, .columns = columns});
}

ProjectionSpec add_linear(ModelSpec& spec, const std::string& module, int64_t outputs,
                          int64_t inputs, bool has_bias) {
  ProjectionSpec projection{.weight = add_matrix(spec, module, outputs, inputs)};
  if (has_bias) projection.bias = add_vector(spec, module + ".bias", outputs);
  return projection;
}

NormSpec add_norm(ModelSpec& spec, const std::string& module, NormKind kind, double epsilon,
                  int64_t width) {
  NormSpec norm{.kind = kind, .epsilon = static_cast<float>(epsilon)};
  norm.weight = add_vector(spec, module + ".weight", width);
  if (kind == NormKind::layer) norm.bias = add_vector(spec, module + ".bias", width);
  return norm;
}

ParameterId add_head(ModelSpec& spec, bool tied) {
  if (tied) return spec.embedding;
  return add_parameter(
      spec, {.name = std::string(head_name), .rows = spec.vocabulary, .columns = spec.hidden});
}

}  // namespace shardlm
