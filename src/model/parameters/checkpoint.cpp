#include "model/parameters/checkpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/gguf/blocks.h"
#include "formats/gguf/model_file.h"
#include "formats/model_config.h"
#include "formats/weights/fp8_tensor.h"
#include "formats/weights/mxfp4_tensor.h"
#include "formats/weights/tensor_names.h"
#include "formats/weights/weight_files.h"
#include "model/gguf/coded_rows.h"
#include "model/gguf/gguf_parameters.h"
#include "model/parameters/parameter_source.h"
#include "model/parameters/text_tensors.h"

namespace shardlm {
namespace {

// Older versions of transformers saved these beside the weights. They follow from the config.
// The last are FP8 checkpoints' scales for activations, which we do not round to FP8.
constexpr auto buffer_suffixes = std::to_array<std::string_view>(
    {".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq", "position_ids", "activation_scale"});

// Weights left over inside the model mean that the config describes another one. Those outside it,
// such as a value head, have no part in the logits.
void check_none_left_over(const TextTensors& tensors,
                          const std::unordered_set<const NamedTensor*>& used,
                          const ModelSpec& spec) {
  const std::string stored_model = tensors.names().stored("model.");
  std::set<std::string_view> modules{first_module(head_name)};
  if (stored_model != "model.") modules.insert(first_module(stored_model));
  for (const Parameter& parameter : spec.parameters) {
    modules.insert(first_module(parameter.name));
    modules.insert(first_module(bare_name(parameter.name)));
  }
  std::vector<std::string> spared = spec.unused_modules;
  for (const LayerSpec& layer : spec.layers) {
    // open_ngram_tables checks these.
    if (layer.ngrams) spared.push_back(layer.ngrams->table.module);
  }
  for (const NamedTensor& named : tensors.table()) {
    const std::string& name = named.first;
    if (used.contains(&named) || !modules.contains(first_module(name))) continue;
    const auto ends_name = [&](std::string_view suffix) { return name.ends_with(suffix); };
    if (std::ranges::any_of(buffer_suffixes, ends_name)) continue;
    const auto holds_it = [&](const std::string& module) { return tensors.is_in(module, name); };
    if (std::ranges::none_of(spared, holds_it)) refuse_left_over(named);
  }
}

// Some rows of one matrix in a tensor: first, first + step and so on.
struct SteppedRows {
  int64_t matrix = 0;
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;
};

SteppedRows find_stepped_rows(const Parameter& parameter, const StackedPlace* stack, Range rows) {
  if (stack == nullptr) return {.first = parameter.first_row + rows.begin, .count = rows.size()};
  return {stack->index, stack->place_of(rows.begin),
          stack->row_order.keeps_order() ? 1 : stack->row_order.groups, rows.size()};
}

template <size_t element_bytes>
void read_transposed(const StoredTensor& tensor, size_t columns, const SteppedRows& rows,
                     std::span<std::byte> target) {
  // A strip's part of a target row is a cache line or two.
  constexpr size_t strip_columns = 32;
  const auto stored_rows = static_cast<size_t>(tensor.shape.back());
  const size_t start = (rows.matrix * columns * stored_rows) + rows.first;
  const auto row_count = static_cast<size_t>(rows.count);
  const size_t step_bytes = rows.step * element_bytes;
  const size_t column_bytes = ((row_count - 1) * step_bytes) + element_bytes;

  std::vector<std::byte> strip(std::min(strip_columns, columns) * column_bytes);
  for (size_t first = 0; first < columns; first += strip_columns) {
    const size_t count = std::min(strip_columns, columns - first);
    for (size_t column = 0; column < count; ++column) {
      const size_t offset = (start + ((first + column) * stored_rows)) * element_bytes;
      tensor.read(static_cast<int64_t>(offset),
                  std::span(strip).subspan(column * column_bytes, column_bytes));
    }
    for (size_t row = 0; row < row_count; ++row) {
      const std::byte* from = &strip[row * step_bytes];
      std::byte* to = &target[((row * columns) + first) * element_bytes];
      for (size_t column = 0; column < count; ++column) {
        std::memcpy(to + (column * element_bytes), from + (column * column_bytes), element_bytes);
      }
    }
  }
}

class Checkpoint final : public ParameterSource {
 public:
  // Of the model's own parameters, or of its prediction head's.
  Checkpoint(const std::filesystem::path& folder, const ModelSpec& spec, bool of_head)
      : folder_(folder),
        tensors_(of_head ? open_prediction_head_files(folder) : open_weight_files(folder)) {
    const Parameter* tied = spec.head == spec.embedding ? &spec.parameters.at(spec.head) : nullptr;
    std::unordered_set<const NamedTensor*> used{tensors_.find(head_name)};
    for (const Parameter& parameter : spec.parameters) {
      if (is_in_prediction_head(parameter.name) != of_head) continue;
      const Place place = find_place(parameter, &parameter == tied);
      places_.emplace(parameter.name, place);
      used.insert({place.values, place.scales});
    }
    if (!of_head) check_none_left_over(tensors_, used, spec);
  }

  DType dtype(const Parameter& parameter) const override {
    return places_.at(parameter.name).values->second.dtype.value_or(DType::f32);
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const Place& place = places_.at(parameter.name);
    const StoredTensor& tensor = place.values->second;
    const int64_t element_bytes = size_of(tensor.dtype.value_or(DType::f32));
    const int64_t row_bytes = parameter.columns * element_bytes;
    invariant(0 <= rows.begin && rows.begin <= rows.end && rows.end <= parameter.rows,
              "the rows are the parameter's");
    invariant(std::ssize(target) == rows.size() * row_bytes, "the target fits the rows");

    if (rows.empty()) return;
    const StackedPlace* stack = place.is_stacked ? &parameter.stacked.value() : nullptr;
    if (stack != nullptr && stack->is_mxfp4) {
      std::vector<float> values(rows.size() * parameter.columns);
      gguf::dequantize(gguf::Type::mxfp4, read_mxfp4(parameter, rows).data(), values);
      std::ranges::copy(std::as_bytes(std::span(values)), target.begin());
      return;
    }
    const SteppedRows own = find_stepped_rows(parameter, stack, rows);
    if (place.is_transposed) {
      const auto read = element_bytes == 2 ? read_transposed<2> : read_transposed<4>;
      return read(tensor, parameter.columns, own, target);
    }
    const int64_t first = (stack != nullptr ? own.matrix * stack->rows : 0) + own.first;
    if (place.scales != nullptr) {
      Fp8Tensor{tensor, place.scales->second, block_.value()}.read_rows(
          {first, first + rows.size()}, target);
    } else {
      tensor.read(first * row_bytes, target);
    }
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    invariant(parameter.format == WeightFormat::mxfp4, "a folder has no other coded format");
    const std::vector<std::byte> blocks = read_mxfp4(parameter, rows);
    const int64_t stored_bytes = traits_of(gguf::Type::mxfp4).row_bytes(parameter.columns);
    const int64_t row_bytes = MatrixShape{1, parameter.columns, WeightFormat::mxfp4}.row_bytes();
    for (int64_t row = 0; row < rows.size(); ++row) {
      code_row(gguf::Type::mxfp4, std::span(blocks).subspan(row * stored_bytes, stored_bytes),
               target.subspan(row * row_bytes, row_bytes));
    }
  }

 private:
  struct Place {
    const NamedTensor* values = nullptr;
    // Only for FP8 and MXFP4.
    const NamedTensor* scales = nullptr;
    bool is_stacked = false;
    bool is_transposed = false;
  };

  std::vector<std::byte> read_mxfp4(const Parameter& parameter, Range rows) const {
    const Place& place = places_.at(parameter.name);
    const StackedPlace& stack = parameter.stacked.value();
    const SteppedRows own = find_stepped_rows(parameter, &stack, rows);
    return Mxfp4Tensor{place.values->second, place.scales->second}.read_gguf_rows(
        (own.matrix * stack.rows) + own.first, own.step, own.count);
  }

  Place find_mxfp4(const Parameter& parameter, const StackedPlace& stack) const {
    const auto find = [&](const char* suffix, const std::vector<int64_t>& shape) {
      const NamedTensor* tensor = tensors_.find(stack.name + suffix);
      if (tensor == nullptr) {
        throw InputError("{}: the weights lack {}{}, which the MXFP4 of config.json calls for",
                         folder_.string(), stack.name, suffix);
      }
      if (tensor->second.dtype_name != "U8") refuse_type(*tensor, "MXFP4 is stored as U8");
      check_shape(*tensor, shape);
      return tensor;
    };
    const int64_t blocks = parameter.columns / mxfp4_block_columns;
    return {find("_blocks", {stack.count, stack.rows, blocks, mxfp4_block_columns / 2}),
            find("_scales", {stack.count, stack.rows, blocks}), /*is_stacked=*/true};
  }

  Place find_place(const Parameter& parameter, bool is_tied) {
    const auto& stack = parameter.stacked;
    if (stack && stack->is_mxfp4) return find_mxfp4(parameter, *stack);
    const std::string& name =
        parameter.published_name.empty() ? parameter.name : parameter.published_name;
    Place place{.values = tensors_.find(name),
                .is_transposed = parameter.transposed && !parameter.is_vector};
    if (place.values == nullptr) place.values = tensors_.find(parameter.name);
    std::vector<int64_t> shape = stored_shape(parameter);
    if (place.values == nullptr && is_tied) place.values = tensors_.find(head_name);
    if (place.values == nullptr && stack) {
      place = {.values = tensors_.find(stack->name), .is_stacked = true};
      shape = stacked_shape(parameter, *stack);
      // Qwen3-VL was published so. As in transformers, only the shape tells.
      const std::vector<int64_t> transposed{stack->count, parameter.columns, stack->rows};
      const bool is_turned = !stack->transposed && place.values != nullptr &&
                             place.values->second.shape == transposed && transposed != shape;
      if (is_turned) shape = transposed;
      place.is_transposed = stack->transposed || is_turned;
    }
    if (place.values == nullptr) {
      const std::string_view advice =
          parameter.name == head_name ? "; if it is tied, set tie_word_embeddings to true" : "";
      throw InputError("{}: the weights lack {}, which config.json calls for{}", folder_.string(),
                       tensors_.names().stored(stack && stack->is_only_form ? stack->name : name),
                       advice);
    }

    const StoredTensor& tensor = place.values->second;
    const bool is_plain = !parameter.is_vector && !parameter.is_filter && !place.is_transposed;
    if (!tensor.dtype && !(is_plain && tensor.dtype_name == fp8_dtype_name)) {
      refuse_type(*place.values,
                  "only F32, F16 and BF16 weights are supported, and F8_E4M3 in linear layers");
    }
    check_shape(*place.values, shape);
    if (!tensor.dtype) place.scales = &find_scales(*place.values);
    return place;
  }

  const NamedTensor& find_scales(const NamedTensor& values) {
    if (!block_) block_ = read_fp8_block(read_text_config(folder_));
    if (!block_) refuse_type(values, "config.json has no quantization_config");
    const std::string name = values.first + std::string(fp8_scales_suffix);
    const auto scales = tensors_.table().find(name);
    if (scales == tensors_.table().end()) refuse_type(values, "the weights lack " + name);
    const Fp8Tensor tensor{values.second, scales->second, *block_};
    if (!tensor.has_readable_scales()) {
      refuse_type(*scales, "scales must be F32, F16, BF16 or F8_E8M0");
    }
    if (!tensor.has_one_scale()) check_shape(*scales, tensor.expected_scales_shape());
    return *scales;
  }

  std::filesystem::path folder_;
  TextTensors tensors_;
  std::optional<ScaleBlock> block_;
  // By the parameters' names.
  std::unordered_map<std::string, Place> places_;
};

class ModelAndHead final : public ParameterSource {
 public:
  ModelAndHead(std::unique_ptr<ParameterSource> model, std::unique_ptr<ParameterSource> head)
      : model_(std::move(model)), head_(std::move(head)) {}

  DType dtype(const Parameter& parameter) const override { return of(parameter).dtype(parameter); }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    of(parameter).read_rows(parameter, rows, target);
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    of(parameter).read_coded_rows(parameter, rows, target);
  }

 private:
  const ParameterSource& of(const Parameter& parameter) const {
    return is_in_prediction_head(parameter.name) ? *head_ : *model_;
  }

  std::unique_ptr<ParameterSource> model_;
  std::unique_ptr<ParameterSource> head_;
};

std::unique_ptr<ParameterSource> open_parameters(const std::filesystem::path& folder,
                                                 const ModelSpec& spec, bool of_head) {
  if (gguf::is_model_file(folder)) return open_gguf_parameters(folder, spec, of_head);
  return std::make_unique<Checkpoint>(folder, spec, of_head);
}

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

std::vector<int64_t> stacked_shape(const Parameter& parameter, const StackedPlace& stack) {
  if (parameter.is_vector) return {stack.count, stack.rows};
  if (stack.transposed) return {stack.count, parameter.columns, stack.rows};
  return {stack.count, stack.rows, parameter.columns};
}

bool keep_mxfp4_experts(ModelSpec& spec) {
  bool has_any = false;
  for (Parameter& parameter : spec.parameters) {
    if (!parameter.stacked || !parameter.stacked->is_mxfp4) continue;
    parameter.format = WeightFormat::mxfp4;
    has_any = true;
  }
  return has_any;
}

std::string describe_shape(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  }
  return fmt::format("[{}]", printable(text));
}

StoredEmbedding inspect_embedding(const std::filesystem::path& folder, const ModelSpec& spec) {
  if (gguf::is_model_file(folder)) return {};
  const std::string& embedding_name = spec.parameters.at(spec.embedding).name;
  std::optional<TextTensors> tensors;
  try {
    tensors.emplace(open_weight_files(folder, std::array{bare_name(embedding_name), head_name}));
  } catch (const InputError&) {
    // A config alone is enough for a plan. Whoever needs the weights meets this error again.
    return {};
  }
  const NamedTensor* embedding = tensors->find(embedding_name);
  const NamedTensor* head = spec.head == spec.embedding ? tensors->find(head_name) : nullptr;
  if (embedding == nullptr && head == nullptr) return {};
  if (embedding == nullptr) return {head->second.dtype};
  const StoredTensor& left = embedding->second;
  if (head == nullptr) return {left.dtype};
  const StoredTensor& right = head->second;
  return {left.dtype, !left.dtype || !right.dtype || left.shape != right.shape ||
                          !have_equal_values(left, right)};
}

std::unique_ptr<ParameterSource> open_checkpoint(const std::filesystem::path& folder,
                                                 const ModelSpec& spec) {
  return open_parameters(folder, spec, /*of_head=*/false);
}

std::unique_ptr<ParameterSource> open_prediction_head(const std::filesystem::path& folder,
                                                      const ModelSpec& spec) {
  return open_parameters(folder, spec, /*of_head=*/true);
}

std::unique_ptr<ParameterSource> with_prediction_head(std::unique_ptr<ParameterSource> model,
                                                      std::unique_ptr<ParameterSource> head) {
  return std::make_unique<ModelAndHead>(std::move(model), std::move(head));
}

}  // namespace shardlm
