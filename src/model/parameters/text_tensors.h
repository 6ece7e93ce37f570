// Finds a model's tensors in a folder's safetensors, and refuses those that do not fit its config.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json/json_object.h"
#include "formats/weights/tensor_names.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {

// "model." of "model.norm.weight".
inline std::string_view first_module(std::string_view name) {
  return name.substr(0, name.find('.') + 1);
}

// The name in a checkpoint that was saved from the base model, without the head around it.
inline std::string_view bare_name(std::string_view name) {
  return name == head_name ? name : name.substr(first_module(name).size());
}

using NamedTensor = TensorTable::value_type;

// A folder's tensors, by the names that a text model has for them.
class TextTensors {
 public:
  explicit TextTensors(TensorTable table)
      : table_(std::move(table)), names_(TextModelNames::found_in(table_)) {}

  const TensorTable& table() const { return table_; }
  const TextModelNames& names() const { return names_; }

  // Null if there is none.
  const NamedTensor* find(std::string_view name) const {
    auto found = table_.find(names_.stored(name));
    if (found == table_.end()) found = table_.find(bare_name(name));
    return found == table_.end() ? nullptr : &*found;
  }

  // Of a name in the checkpoint.
  bool is_in(const std::string& module, std::string_view stored_name) const {
    return stored_name.starts_with(names_.stored(module) + ".") ||
           stored_name.starts_with(std::string(bare_name(module)) + ".");
  }

 private:
  TensorTable table_;
  TextModelNames names_;
};

inline void check_shape(const NamedTensor& named, const std::vector<int64_t>& expected) {
  const auto& [name, tensor] = named;
  if (tensor.shape == expected) return;
  throw InputError("{}: {} has shape {}, but config.json calls for {}",
                   tensor.file->path().string(), name, describe_shape(tensor.shape),
                   describe_shape(expected));
}

[[noreturn]] inline void refuse_type(const NamedTensor& named, std::string_view reason) {
  const auto& [name, tensor] = named;
  throw InputError("{}: {} has type {}, but {}", tensor.file->path().string(), name,
                   tensor.dtype_name, reason);
}

[[noreturn]] inline void refuse_left_over(const NamedTensor& named) {
  throw InputError("{}: holds {}, but the model that config.json describes has no such weight",
                   named.second.file->path().string(), printable(named.first));
}

}  // namespace shardlm
