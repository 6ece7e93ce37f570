#include "model/gguf/gguf_ngrams.h"

#include <algorithm>
#include <array>
#include <limits>

#include "formats/gguf/config.h"
#include "formats/gguf/model_file.h"
#include "formats/gguf/row_table.h"
#include "model/parameters/checkpoint.h"

namespace shardlm {
namespace {

std::string ngram_key(std::string_view name) {
  return fmt::format("qwen4exp.ple.{}", name);
}

// llama.cpp reads no more of a list than it needs.
std::vector<int64_t> read_ngram_list(const JsonObject& metadata, std::string_view name,
                                     size_t count) {
  auto values = metadata.get<std::vector<int64_t>>(ngram_key(name));
  if (values.size() < count) metadata.fail(ngram_key(name), fmt::format("needs {} entries", count));
  values.resize(count);
  return values;
}

const gguf::TensorEntry& ngram_tensor_of(const gguf::ModelFile& file) {
  const gguf::TensorEntry* entry = file.find(gguf::ngram_table_name);
  invariant(entry != nullptr, "a config has n-grams only if its file has their table");
  return *entry;
}

}  // namespace

void open_gguf_ngram_table(const std::filesystem::path& path, NgramTable& table) {
  const gguf::ModelFile file(path);
  const JsonObject& metadata = file.metadata();
  table.multipliers = read_ngram_list(metadata, "layer_multipliers", table.multipliers.size());
  for (const auto& [name, values] :
       {std::pair{"head_vocab_sizes", &table.head_rows}, {"head_offsets", &table.head_starts}}) {
    if (read_ngram_list(metadata, name, values->size()) == *values) continue;
    metadata.refuse(ngram_key(name), "the heads must follow each other, with consecutive primes");
  }
  const gguf::TensorEntry& entry = ngram_tensor_of(file);
  if (const std::vector shape{table.rows, table.columns}; entry.shape != shape) {
    throw InputError("{}: {} has shape {}, but the header calls for {}", path.string(),
                     gguf::ngram_table_name, describe_shape(entry.shape), describe_shape(shape));
  }
  file.require_whole();
  table.values = gguf::map_row_table(entry);
}

int64_t gguf_ngram_table_bytes(const std::filesystem::path& path) {
  const gguf::ModelFile file(path);
  return ngram_tensor_of(file).bytes.size();
}

void add_gguf_ngram_keys(const ModelSpec& spec, gguf::HeaderWriter& header) {
  const auto has_ngrams = [](const LayerSpec& layer) { return layer.ngrams.has_value(); };
  const auto layer = std::ranges::find_if(spec.layers, has_ngrams);
  if (layer == spec.layers.end()) return;
  const NgramTable& table = layer->ngrams->table;
  const int64_t heads = std::ssize(table.head_rows);
  if (std::ranges::count_if(spec.layers, has_ngrams) > 1 || heads * table.columns != spec.hidden ||
      heads > 64 || table.rows > std::numeric_limits<int32_t>::max()) {
    throw InputError(
        "llama.cpp takes one layer in ple_layer_ids, with a ple_embed_dim of the hidden size, at "
        "most 64 heads and fewer than 2^31 rows");
  }
  header.add_list(ngram_key("layers"),
                  std::array{static_cast<int32_t>(layer - spec.layers.begin())});
  header.add_u32(ngram_key("ngram_size"), table.reach() + 1);
  header.add_u32(ngram_key("heads_per_ngram"), heads / table.reach());
  header.add_u32(ngram_key("conv_kernel"), spec.parameters.at(layer->ngrams->filters).columns);
  header.add_u32(ngram_key("eos_token_id"), table.eos_id);
  header.add_u32("qwen4exp.embedding_length_per_layer_input", table.columns);
  header.add_u64s(ngram_key("layer_multipliers"), table.multipliers);
  header.add_u64s(ngram_key("head_offsets"), table.head_starts);
  header.add_u64s(ngram_key("head_vocab_sizes"), table.head_rows);
}

NgramTableSource::NgramTableSource(const NgramTable& table)
    : parameter_{.name = table.whole_name(),
                 .rows = table.rows,
                 .columns = table.columns,
                 .is_table = true},
      values_(table.values) {}

GgufTensor NgramTableSource::plan(const ModelSpec& spec, GgufFileType type) const {
  const GgufPlace place{.tensor = std::string(gguf::ngram_table_name), .rows = parameter_.rows};
  return {choose_gguf_type(spec, parameter_, place.tensor, type),
          {{&parameter_, place, {0, place.rows}}}};
}

}  // namespace shardlm
