// A source with some parameters of its own, in f32, which leaves the others to another source.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// The rows count through the whole of a fused tensor.
using RowReader = std::function<std::vector<float>(Range rows)>;
// By the parameters' names.
using RowReaders = std::map<std::string, RowReader, std::less<>>;

// A reader may refer to `base`, which the result keeps.
std::unique_ptr<ParameterSource> overlay(std::unique_ptr<ParameterSource> base, RowReaders own);

// Reads the tensor that holds the parameter, from a source that must outlive the result.
RowReader reader_of(const ParameterSource& source, Parameter parameter);

}  // namespace shardlm
