// What the families share: limits on a config's sizes, and ways to add to the table of parameters.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "formats/json/json_object.h"
#include "model/spec.h"

namespace shardlm {

// Far above any real model's, and low enough that no count of bytes overflows.
constexpr Limits<int64_t> vocabulary_limits{1, int64_t{1} << 24};
constexpr Limits<int64_t> hidden_limits{1, int64_t{1} << 18};
constexpr Limits<int64_t> mlp_width_limits{1, int64_t{1} << 20};
constexpr Limits<int64_t> layer_limits{1, 4096};
constexpr Limits<int64_t> head_limits{1, 4096};
constexpr Limits<int64_t> position_limits{1, int64_t{1} << 30};
constexpr Limits<double> epsilon_limits{0, 1};

Activation read_activation(const JsonObject& config, std::string_view key, Activation fallback);

// The width of each head when `heads`, which `heads_key` gave, share the hidden size.
int64_t head_dim_from_hidden(const JsonObject& config, std::string_view heads_key, int64_t hidden,
                             int64_t heads);

ParameterId add_parameter(ModelSpec& spec, Parameter parameter);

// `module` is the name in a checkpoint, without ".weight" or ".bias".
ParameterId add_matrix(ModelSpec& spec, const std::string& module, int64_t rows, int64_t columns);
ProjectionSpec add_linear(ModelSpec& spec, const std::string& module, int64_t outputs,
                          int64_t inputs, bool has_bias);
NormSpec add_norm(ModelSpec& spec, const std::string& module, NormKind kind, double epsilon,
                  int64_t width);

// The embedding if `tied`, else a matrix of its own.
ParameterId add_head(ModelSpec& spec, bool tied);

}  // namespace shardlm
