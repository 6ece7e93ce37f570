#include "model/parameters/ngram_tables.h"

#include <algorithm>
#include <set>
#include <utility>

#include "formats/gguf/model_file.h"
#include "formats/model_config.h"
#include "formats/weights/fp8_tensor.h"
#include "formats/weights/weight_files.h"
#include "model/gguf/gguf_ngrams.h"
#include "model/parameters/float_rows.h"
#include "model/parameters/text_tensors.h"

namespace shardlm {
namespace {

class TableReader {
 public:
  TableReader(const std::filesystem::path& folder, const TextTensors& tensors, NgramTable& table)
      : folder_(folder), tensors_(tensors), table_(table) {}

  void open() {
    const auto [multipliers, head_rows, head_starts] = hash_buffers_of(table_);
    // An export with a vocabulary of another size has other multipliers than its config gives.
    table_.multipliers = read_buffer(multipliers);
    check_buffer(head_rows);
    check_buffer(head_starts);
    std::vector<StoredTensor> parts = find_parts();
    const float scale = parts.front().dtype ? 1 : read_scale();
    check_all_are_used();
    table_.values = map_row_table(std::move(parts), scale);
  }

 private:
  const NamedTensor* find(const std::string& name) {
    return *used_.insert(tensors_.find(name)).first;
  }

  const NamedTensor& require(const std::string& name, std::string_view by) {
    if (const NamedTensor* named = find(name)) return *named;
    throw InputError("{}: the weights lack {}, which {} calls for", folder_.string(),
                     tensors_.names().stored(name), by);
  }

  // As in transformers, the config's values stand for a buffer that is absent.
  std::vector<int64_t> read_buffer(const HashBuffer& buffer) {
    std::vector<int64_t> values = buffer.values;
    if (const NamedTensor* named = find(buffer.name)) {
      if (named->second.dtype_name != "I64") refuse_type(*named, "a hash's integers must be I64");
      check_shape(*named, {std::ssize(values)});
      named->second.read(0, std::as_writable_bytes(std::span(values)));
    }
    return values;
  }

  void check_buffer(const HashBuffer& buffer) {
    const std::vector<int64_t> values = read_buffer(buffer);
    const auto [stored, expected] = std::ranges::mismatch(values, buffer.values);
    if (stored == values.end()) return;
    const auto& [name, tensor] = *find(buffer.name);
    throw InputError(
        "{}: {} has {} for head {}, but ngram_vocab_size_base in config.json calls for {}",
        tensor.file->path().string(), name, *stored, stored - values.begin(), *expected);
  }

  std::vector<StoredTensor> find_parts() {
    std::vector<StoredTensor> parts;
    const auto add = [&](const NamedTensor& named, int64_t rows) {
      const StoredTensor& tensor = named.second;
      if (!tensor.dtype && tensor.dtype_name != fp8_dtype_name) {
        refuse_type(named, "an n-gram table must be F32, F16, BF16 or F8_E4M3");
      }
      if (!parts.empty() && tensor.dtype_name != parts.front().dtype_name) {
        refuse_type(named, "the table's first shard has " + parts.front().dtype_name);
      }
      check_shape(named, {rows, table_.columns});
      parts.push_back(tensor);
    };
    if (const NamedTensor* whole = find(table_.whole_name())) {
      add(*whole, table_.rows);
      return parts;
    }
    for (int64_t shard = 0; shard < table_.shards(); ++shard) {
      add(require(table_.shard_name(shard), "config.json"), table_.rows_of_shard(shard).size());
    }
    return parts;
  }

  float read_scale() {
    const NamedTensor& named = require(table_.whole_name() + "_scale", "a table in FP8");
    const StoredTensor& tensor = named.second;
    if (!tensor.dtype) refuse_type(named, "a table's scale must be F32, F16 or BF16");
    if (!tensor.shape.empty()) check_shape(named, {1});
    std::vector<std::byte> stored(tensor.bytes.size());
    tensor.read(0, stored);
    float scale = 0;
    widen(*tensor.dtype, stored.data(), {&scale, 1});
    return scale;
  }

  void check_all_are_used() const {
    for (const NamedTensor& named : tensors_.table()) {
      if (tensors_.is_in(table_.module, named.first) && !used_.contains(&named))
        refuse_left_over(named);
    }
  }

  const std::filesystem::path& folder_;
  const TextTensors& tensors_;
  NgramTable& table_;
  std::set<const NamedTensor*> used_;
};

class GeneratedTable final : public RowTable {
 public:
  GeneratedTable(std::shared_ptr<const ParameterSource> source, const NgramTable& table)
      : source_(std::move(source)),
        parameter_{.name = table.whole_name(), .rows = table.rows, .columns = table.columns} {}

  void look_up(std::span<const Request> requests) const override {
    for (const auto& [row, target] : requests) {
      read_float_rows(*source_, parameter_, {row, row + 1},
                      {target, static_cast<size_t>(parameter_.columns)});
    }
  }

  DType dtype() const override { return source_->dtype(parameter_); }

  void read_rows(Range rows, std::span<std::byte> target) const override {
    source_->read_rows(parameter_, rows, target);
  }

 private:
  std::shared_ptr<const ParameterSource> source_;
  Parameter parameter_;
};

std::vector<NgramTable*> tables_in(ModelSpec& spec) {
  std::vector<NgramTable*> tables;
  for (LayerSpec& layer : spec.layers) {
    if (layer.ngrams) tables.push_back(&layer.ngrams->table);
  }
  return tables;
}

bool has_fp8_tables(const JsonObject& config) {
  if (!config.is_set("quantization_config")) return false;
  const auto settings = config.get<JsonObject>("quantization_config");
  return settings.is_set("modules_to_convert") &&
         std::ranges::any_of(
             settings.get<std::vector<std::string>>("modules_to_convert"),
             [](const std::string& name) { return name.ends_with("ngram_embedding"); });
}

int64_t table_element_bytes(const std::filesystem::path& folder, const ModelSpec& spec) {
  constexpr auto endings =
      std::to_array<std::string_view>({"ngram_embedding.weight", "ngram_embedding.shard_0.weight"});
  try {
    for (const auto& entry : open_weight_files(folder, endings)) {
      const auto ends_name = [&](std::string_view ending) { return entry.first.ends_with(ending); };
      if (std::ranges::any_of(endings, ends_name))
        return size_of(entry.second.dtype.value_or(DType::i8));
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
    // A config alone is enough for a plan. Whoever needs the weights meets this error again.
  }
  return has_fp8_tables(read_text_config(folder)) ? 1
                                                  : size_of(spec.stored_dtype.value_or(DType::f32));
}

}  // namespace

void open_ngram_tables(const std::filesystem::path& folder, ModelSpec& spec) {
  const std::vector<NgramTable*> tables = tables_in(spec);
  if (tables.empty()) return;
  if (gguf::is_model_file(folder)) return open_gguf_ngram_table(folder, *tables.front());
  const TextTensors tensors(open_weight_files(folder));
  for (NgramTable* table : tables) {
    TableReader(folder, tensors, *table).open();
  }
}

void generate_ngram_tables(const std::shared_ptr<const ParameterSource>& source, ModelSpec& spec) {
  for (NgramTable* table : tables_in(spec)) {
    table->values = std::make_shared<GeneratedTable>(source, *table);
  }
}

void measure_ngram_tables(const std::filesystem::path& folder, ModelSpec& spec) {
  const std::vector<NgramTable*> tables = tables_in(spec);
  if (tables.empty()) return;
  if (gguf::is_model_file(folder)) {
    tables.front()->stored_bytes = gguf_ngram_table_bytes(folder);
    return;
  }
  const int64_t element_bytes = table_element_bytes(folder, spec);
  for (NgramTable* table : tables) {
    table->stored_bytes = table->rows * table->columns * element_bytes;
  }
}

std::array<HashBuffer, 3> hash_buffers_of(const NgramTable& table) {
  return {{{table.module + ".layer_multipliers", table.multipliers},
           {table.module + ".ngram_heads_vocab_sizes", table.head_rows},
           {table.module + ".ngram_heads_offsets", table.head_starts}}};
}

}  // namespace shardlm
