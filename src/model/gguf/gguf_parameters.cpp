#include "model/gguf/gguf_parameters.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "formats/gguf/blocks.h"
#include "formats/gguf/config.h"
#include "formats/gguf/model_file.h"
#include "formats/weights/tensor_names.h"
#include "model/gguf/coded_rows.h"
#include "model/gguf/tensor_places.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

struct GgufSource : GgufPlace {
  const gguf::TensorEntry* entry = nullptr;
  // Null, or of the same type.
  const gguf::TensorEntry* rest_entry = nullptr;
};

using GgufSources = std::unordered_map<std::string, GgufSource>;

// The converter drops a single row's extent from some tensors.
std::vector<int64_t> without_leading_ones(std::vector<int64_t> shape) {
  while (shape.size() > 1 && shape.front() == 1)
    shape.erase(shape.begin());
  return shape;
}

const gguf::TensorEntry* find_entry(const gguf::ModelFile& file, const Parameter& parameter,
                                    const GgufPlace& place) {
  const gguf::TensorEntry* entry = file.find(place.tensor);
  if (entry == nullptr) {
    throw InputError("{}: lacks {}, which its header calls for", file.path().string(),
                     place.tensor);
  }
  const std::vector<int64_t> shape = place.shape(parameter);
  if (without_leading_ones(entry->shape) != without_leading_ones(shape)) {
    throw InputError("{}: {} has shape {}, but the header calls for {}", file.path().string(),
                     place.tensor, describe_shape(entry->shape), describe_shape(shape));
  }
  if (parameter.is_vector && !traits_of(entry->type).element) {
    throw InputError("{}: {} has the type {}, but a vector must be F32, F16 or BF16",
                     file.path().string(), place.tensor, traits_of(entry->type).name);
  }
  return entry;
}

template <class IsWanted>
GgufSources find_sources(const gguf::ModelFile& file, const ModelSpec& spec,
                         const IsWanted& is_wanted) {
  const auto places =
      find_gguf_places(spec, [&](std::string_view name) { return file.find(name) != nullptr; });
  GgufSources sources;
  for (const Parameter& parameter : spec.parameters) {
    if (!is_wanted(parameter)) continue;
    const GgufPlace& place = places.at(parameter.name);
    GgufSource source{place, find_entry(file, parameter, place)};
    if (!place.rest.empty()) {
      source.rest_entry = find_entry(file, parameter, place.place_of_rest(parameter));
      if (source.rest_entry->type != source.entry->type) {
        throw InputError("{}: {} and {} have different types, which is not supported",
                         file.path().string(), place.tensor, place.rest);
      }
    }
    sources.emplace(parameter.name, std::move(source));
  }
  return sources;
}

// Tensors left over mean that the header describes another model.
void check_none_unused(const gguf::ModelFile& file, const GgufSources& sources,
                       const ModelSpec& spec) {
  std::set<const gguf::TensorEntry*> used{file.find(gguf::rope_divisors_name)};
  if (spec.family == "phi3") {
    used.insert({file.find(gguf::short_factors_name), file.find(gguf::long_factors_name)});
  }
  if (spec.embeds) used.insert(file.find("output.weight"));
  for (const auto& [name, source] : sources) {
    used.insert({source.entry, source.rest_entry});
  }
  if (std::ranges::any_of(spec.layers,
                          [](const auto& layer) { return layer.ngrams.has_value(); })) {
    used.insert(file.find(gguf::ngram_table_name));
  }
  for (const std::string& name : unused_gguf_tensors(spec)) {
    used.insert(file.find(name));
  }
  const std::string head_block = fmt::format("blk.{}.", spec.layers.size());
  const bool has_head = has_prediction_head(file);
  for (const auto& [name, entry] : file.tensors()) {
    if (used.contains(&entry) || (has_head && name.starts_with(head_block))) continue;
    if (!tower_of(file, name).empty()) continue;
    throw InputError("{}: holds {}, but the model that its header describes has no such weight",
                     file.path().string(), printable(name));
  }
}

// Reads some rows as the file has them, in the parameter's order.
class StoredRows {
 public:
  StoredRows(const GgufSource& source, const Parameter& parameter)
      : source_(source),
        parameter_(parameter),
        row_bytes_(traits_of(source.entry->type).row_bytes(parameter.columns)) {}

  void read(Range rows, std::span<std::byte> target) const {
    invariant(0 <= rows.begin && rows.end <= parameter_.rows &&
                  std::ssize(target) == rows.size() * row_bytes_,
              "the rows are the parameter's, and the target fits them");
    if (source_.row_order.width == 1 && !source_.row_order.keeps_order()) {
      return for_each(rows, [&](int64_t index, std::span<const std::byte> row) {
        std::ranges::copy(row, &target[index * row_bytes_]);
      });
    }
    for (int64_t first = rows.begin, end = first; first < rows.end; first = end) {
      while (end < rows.end && stored(end) - stored(first) == end - first)
        ++end;
      read_run(stored(first),
               target.subspan((first - rows.begin) * row_bytes_, (end - first) * row_bytes_));
    }
  }

  // Calls `visit(index, bytes)` for each of the rows. Those that lie between them are read too, but
  // no more than a head's.
  template <class Visit>
  void for_each(Range rows, const Visit& visit) const {
    const int64_t width = source_.row_order.width;
    for (Range part{rows.begin, rows.begin}; part.end < rows.end;) {
      part = {part.end, part.end + 1};
      Range span{stored(part.begin), stored(part.begin) + 1};
      for (; part.end < rows.end && (width == 1 || stored(part.end) == span.end); ++part.end) {
        span = {std::min(span.begin, stored(part.end)), std::max(span.end, stored(part.end) + 1)};
      }
      const auto count = static_cast<size_t>(span.size() * row_bytes_);
      // NOLINTNEXTLINE(*-avoid-c-arrays): a vector would clear it first.
      const auto memory = std::make_unique_for_overwrite<std::byte[]>(count);
      const std::span bytes(memory.get(), count);
      read_run(span.begin, bytes);
      for (int64_t row = part.begin; row < part.end; ++row) {
        visit(row - rows.begin, bytes.subspan((stored(row) - span.begin) * row_bytes_, row_bytes_));
      }
    }
  }

 private:
  int64_t stored(int64_t row) const { return source_.row_of(parameter_, row); }

  void read_run(int64_t first, std::span<std::byte> target) const {
    const gguf::TensorEntry& entry = *source_.entry;
    const int64_t start = first * row_bytes_;
    const int64_t own = std::clamp<int64_t>(entry.bytes.size() - start, 0, std::ssize(target));
    if (own > 0) entry.file->read(entry.bytes.begin + start, target.first(own));
    if (own == std::ssize(target)) return;
    const gguf::TensorEntry& rest = *source_.rest_entry;
    rest.file->read(rest.bytes.begin + start + own - entry.bytes.size(), target.subspan(own));
  }

  const GgufSource& source_;
  const Parameter& parameter_;
  int64_t row_bytes_;
};

class GgufParameters final : public ParameterSource {
 public:
  GgufParameters(const std::filesystem::path& path, const ModelSpec& spec, bool of_head)
      : file_(path), sources_(find_sources(file_, spec, [&](const Parameter& parameter) {
          return is_in_prediction_head(parameter.name) == of_head;
        })) {
    file_.require_whole();
    if (!of_head) check_none_unused(file_, sources_, spec);
  }

  DType dtype(const Parameter& parameter) const override {
    return dtype_as_stored(parameter).value_or(DType::f32);
  }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const GgufSource& source = sources_.at(parameter.name);
    const StoredRows stored(source, parameter);
    if (dtype_as_stored(parameter)) return stored.read(rows, target);

    std::vector<float> values(parameter.columns);
    invariant(target.size() == rows.size() * values.size() * sizeof(float),
              "the target fits the rows");
    stored.for_each(rows, [&](int64_t index, std::span<const std::byte> row) {
      dequantize(source.entry->type, row.data(), values);
      std::byte* next = &target[index * values.size() * sizeof(float)];
      for (int64_t column = 0; column < parameter.columns; ++column, next += sizeof(float)) {
        const float own = values[source.column_order(column)];
        const float value = source.is_negated_exponential ? std::log(-own) : own - parameter.offset;
        std::memcpy(next, &value, sizeof(value));
      }
    });
  }

  void read_coded_rows(const Parameter& parameter, Range rows,
                       std::span<std::byte> target) const override {
    const GgufSource& source = sources_.at(parameter.name);
    const gguf::Type type = source.entry->type;
    const int64_t row_bytes = MatrixShape{1, parameter.columns, format_for(type)}.row_bytes();
    if (parameter.format != format_for(type)) {
      throw InputError("{}: changed while it was opened; start again", file_.path().string());
    }
    const StoredRows stored(source, parameter);
    if (needs_no_coding(type)) return stored.read(rows, target);
    stored.for_each(rows, [&](int64_t index, std::span<const std::byte> row) {
      code_row(type, row, target.subspan(index * row_bytes, row_bytes));
    });
  }

 private:
  // None if the values have to be worked out.
  std::optional<DType> dtype_as_stored(const Parameter& parameter) const {
    const GgufSource& source = sources_.at(parameter.name);
    const bool is_changed = parameter.offset != 0 || source.is_negated_exponential ||
                            !source.column_order.keeps_order();
    return is_changed ? std::nullopt : traits_of(source.entry->type).element;
  }

  gguf::ModelFile file_;
  GgufSources sources_;
};

}  // namespace

std::unique_ptr<ParameterSource> open_gguf_parameters(const std::filesystem::path& file,
                                                      const ModelSpec& spec, bool of_head) {
  return std::make_unique<GgufParameters>(file, spec, of_head);
}

WeightFormat keep_gguf_formats(const std::filesystem::path& file, ModelSpec& spec, bool of_head) {
  const gguf::ModelFile opened(file);
  const auto is_wanted = [&](const Parameter& parameter) {
    return is_in_prediction_head(parameter.name) == of_head;
  };
  const GgufSources sources = find_sources(opened, spec, is_wanted);
  std::map<WeightFormat, int64_t> weights;
  for (Parameter& parameter : spec.parameters) {
    if (parameter.is_vector || parameter.is_filter || !is_wanted(parameter)) continue;
    const GgufSource& source = sources.at(parameter.name);
    const WeightFormat format = format_for(source.entry->type);
    parameter.format = format;
    if (is_coded(format)) parameter.column_order = source.column_order;
    // Gemma 4's can outweigh all its layers, and often has another type.
    if (!parameter.is_table) weights[format] += parameter.rows * parameter.columns;
  }
  return std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

}  // namespace shardlm
