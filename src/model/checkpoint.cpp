#include "model/checkpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "formats/json_object.h"
#include "formats/weight_files.h"
#include "model/parameter_source.h"

namespace shardlm {
namespace {

// Older versions of transformers saved these beside the weights. They follow from the config.
constexpr auto buffer_suffixes = std::to_array<std::string_view>(
    {".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq", "position_ids"});

// "model." of "model.norm.weight".
std::string_view first_module(std::string_view name) {
  return name.substr(0, name.find('.') + 1);
}

// The name in a checkpoint that was saved from the base model, without the head around it.
std::string_view bare_name(std::string_view name) {
  return name == head_name ? name : name.substr(first_module(name).size());
}

TensorTable::const_iterator find_tensor(const TensorTable& tensors, std::string_view name) {
  const auto found = tensors.find(name);
  return found != tensors.end() ? found : tensors.find(bare_name(name));
}

void check_tensor(std::string_view name, const StoredTensor& tensor, const Parameter& parameter) {
  const std::string file = tensor.file->path().string();
  if (!tensor.dtype) {
    throw InputError("{}: {} has type {}, but only F32, F16 and BF16 weights are supported", file,
                     name, tensor.dtype_name);
  }
  const std::vector<int64_t> expected = stored_shape(parameter);
  if (tensor.shape != expected) {
    throw InputError("{}: {} has shape {}, but config.json calls for {}", file, name,
                     describe_shape(tensor.shape), describe_shape(expected));
  }
}

// Weights left over inside the model mean that the config describes another one. Those outside it,
// such as a value head, have no part in the logits.
void check_none_left_over(const TensorTable& tensors, const std::set<std::string_view>& used,
                          const ModelSpec& spec) {
  std::set<std::string_view> modules{first_module(head_name)};
  for (const Parameter& parameter : spec.parameters) {
    modules.insert(first_module(parameter.name));
    modules.insert(first_module(bare_name(parameter.name)));
  }
  for (const auto& [name, tensor] : tensors) {
    if (used.contains(name) || !modules.contains(first_module(name))) continue;
    const auto ends_name = [&](std::string_view suffix) { return name.ends_with(suffix); };
    if (std::ranges::any_of(buffer_suffixes, ends_name)) continue;
    throw InputError("{}: holds {}, but the model that config.json describes has no such weight",
                     tensor.file->path().string(), printable(name));
  }
}

template <size_t element_bytes>
void read_transposed(const StoredTensor& tensor, Range rows, std::span<std::byte> target) {
  // A strip's part of a target row is a cache line or two.
  constexpr size_t strip_columns = 32;
  const auto columns = static_cast<size_t>(tensor.shape[0]);
  const auto stored_rows = static_cast<size_t>(tensor.shape[1]);
  const auto first_row = static_cast<size_t>(rows.begin);
  const auto row_count = static_cast<size_t>(rows.size());
  const size_t column_bytes = row_count * element_bytes;

  std::vector<std::byte> strip(std::min(strip_columns, columns) * column_bytes);
  for (size_t first = 0; first < columns; first += strip_columns) {
    const size_t count = std::min(strip_columns, columns - first);
    for (size_t column = 0; column < count; ++column) {
      const size_t offset = (((first + column) * stored_rows) + first_row) * element_bytes;
      tensor.read(static_cast<int64_t>(offset),
                  std::span(strip).subspan(column * column_bytes, column_bytes));
    }
    for (size_t row = 0; row < row_count; ++row) {
      const std::byte* from = &strip[row * element_bytes];
      std::byte* to = &target[((row * columns) + first) * element_bytes];
      for (size_t column = 0; column < count; ++column) {
        std::memcpy(to + (column * element_bytes), from + (column * column_bytes), element_bytes);
      }
    }
  }
}

class Checkpoint final : public ParameterSource {
 public:
  Checkpoint(const std::filesystem::path& folder, const ModelSpec& spec) {
    const TensorTable stored = open_weight_files(folder);
    const Parameter* tied = spec.head == spec.embedding ? &spec.parameters.at(spec.head) : nullptr;
    std::set<std::string_view> used{head_name};
    for (const Parameter& parameter : spec.parameters) {
      auto found = find_tensor(stored, parameter.name);
      if (found == stored.end() && &parameter == tied) found = stored.find(head_name);
      if (found == stored.end()) {
        const std::string_view advice =
            parameter.name == head_name ? "; if it is tied, set tie_word_embeddings to true" : "";
        throw InputError("{}: the weights lack {}, which config.json calls for{}", folder.string(),
                         parameter.name, advice);
      }
      check_tensor(found->first, found->second, parameter);
      tensors_.emplace(parameter.name, found->second);
      used.insert(found->first);
    }
    check_none_left_over(stored, used, spec);
  }

  DType dtype(const Parameter& parameter) const override {
    return tensors_.at(parameter.name).dtype.value();
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const StoredTensor& tensor = tensors_.at(parameter.name);
    const int64_t element_bytes = size_of(tensor.dtype.value());
    const int64_t row_bytes = parameter.columns * element_bytes;
    invariant(0 <= rows.begin && rows.begin <= rows.end && rows.end <= parameter.rows,
              "the rows are the parameter's");
    invariant(std::ssize(target) == rows.size() * row_bytes, "the target fits the rows");

    const Range stored_rows{parameter.first_row + rows.begin, parameter.first_row + rows.end};
    if (!parameter.transposed || parameter.is_vector) {
      tensor.read(stored_rows.begin * row_bytes, target);
    } else if (element_bytes == 2) {
      read_transposed<2>(tensor, stored_rows, target);
    } else {
      read_transposed<4>(tensor, stored_rows, target);
    }
  }

 private:
  // By the parameters' names.
  TensorTable tensors_;
};

void read_floats(const StoredTensor& tensor, int64_t first, std::span<float> target) {
  const DType dtype = tensor.dtype.value();
  std::vector<std::byte> bytes(target.size() * static_cast<size_t>(size_of(dtype)));
  tensor.read(first * size_of(dtype), bytes);
  widen(dtype, bytes.data(), target);
}

// The two have one shape. Their types may differ.
bool have_equal_values(const StoredTensor& left, const StoredTensor& right) {
  constexpr int64_t chunk_elements = 16384;
  const int64_t elements = left.bytes.size() / size_of(left.dtype.value());
  std::vector<float> left_values;
  std::vector<float> right_values;
  for (int64_t first = 0; first < elements; first += chunk_elements) {
    const auto count = static_cast<size_t>(std::min(chunk_elements, elements - first));
    left_values.resize(count);
    right_values.resize(count);
    read_floats(left, first, left_values);
    read_floats(right, first, right_values);
    if (left_values != right_values) return false;
  }
  return true;
}

}  // namespace

std::vector<int64_t> stored_shape(const Parameter& parameter) {
  const int64_t rows = parameter.fused_rows > 0 ? parameter.fused_rows : parameter.rows;
  if (parameter.is_vector) return {rows};
  if (parameter.is_filter) return {rows, 1, parameter.columns};
  if (parameter.transposed) return {parameter.columns, rows};
  return {rows, parameter.columns};
}

std::string describe_shape(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  }
  return fmt::format("[{}]", printable(text));
}

StoredEmbedding inspect_embedding(const std::filesystem::path& folder, const ModelSpec& spec) {
  TensorTable tensors;
  try {
    tensors = open_weight_files(folder);
  } catch (const InputError&) {
    // A config alone is enough for a plan. Whoever needs the weights meets this error again.
    return {};
  }
  const auto embedding = find_tensor(tensors, spec.parameters.at(spec.embedding).name);
  const auto head = spec.head == spec.embedding ? tensors.find(head_name) : tensors.end();
  if (embedding == tensors.end() && head == tensors.end()) return {};
  if (embedding == tensors.end()) return {head->second.dtype};
  const StoredTensor& left = embedding->second;
  if (head == tensors.end()) return {left.dtype};
  const StoredTensor& right = head->second;
  return {left.dtype, !left.dtype || !right.dtype || left.shape != right.shape ||
                          !have_equal_values(left, right)};
}

std::unique_ptr<ParameterSource> open_checkpoint(const std::filesystem::path& folder,
                                                 const ModelSpec& spec) {
  return std::make_unique<Checkpoint>(folder, spec);
}

}  // namespace shardlm
