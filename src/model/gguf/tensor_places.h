// Where a GGUF file has each parameter, and what llama.cpp's converter did to it.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"

namespace shardlm {

struct GgufPlace {
  std::string tensor;
  // Of the tensor, or of each expert in a stack of them. The parameter's rows start at `first_row`.
  int64_t rows = 0;
  int64_t first_row = 0;
  int64_t expert = 0;
  // 0 if the tensor is no stack.
  int64_t experts = 0;
  Interleaving row_order;
  Interleaving column_order;
  // The file has -exp(value). Otherwise it has the value plus its Parameter::offset.
  bool is_negated_exponential = false;
  // If the parameter has more rows than `tensor`, this one has the others, in order.
  std::string rest;

  GgufPlace place_of_rest(const Parameter& parameter) const {
    return {.tensor = rest, .rows = parameter.rows - rows};
  }

  // Counted through the whole tensor.
  int64_t row_of(const Parameter& parameter, int64_t row) const {
    return (expert * rows) + first_row + parameter.first_row + row_order(row);
  }
  // With the columns last.
  std::vector<int64_t> shape(const Parameter& parameter) const;
};

// By the parameters' names. Some tensors may be fused, and are taken to be if `has_tensor` says so.
std::map<std::string, GgufPlace, std::less<>> find_gguf_places(
    const ModelSpec& spec, const std::function<bool(std::string_view name)>& has_tensor);

// Published files may have keys and values for the layers that read another's.
std::set<std::string> unused_gguf_tensors(const ModelSpec& spec);

}  // namespace shardlm
