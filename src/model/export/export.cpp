#include "model/export/export.h"

#include <algorithm>
#include <array>
#include <deque>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/chat_template_file.h"
#include "formats/files/binary_file.h"
#include "formats/files/durable_file.h"
#include "formats/gguf/model_file.h"
#include "formats/model_config.h"
#include "formats/model_files.h"
#include "model/export/peft_files.h"
#include "model/export/stochastic_rounding.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view config_name = "config.json";
constexpr std::string_view generation_name = "generation_config.json";
constexpr std::string_view single_name = "model.safetensors";
constexpr std::string_view index_name = "model.safetensors.index.json";
constexpr auto vocabulary_names =
    std::to_array<std::string_view>({"tokenizer.json", "added_tokens.json", "vocab.json",
                                     "merges.txt", "tokenizer.model", "tiktoken.model"});
constexpr auto tokenizer_settings_names = std::to_array<std::string_view>(
    {template_file_name, tokenizer_config_name, "special_tokens_map.json"});

std::string shard_name(size_t number, size_t count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", number, count);
}

bool is_shard_name(std::string_view name) {
  std::string zeroed(name);
  std::ranges::replace_if(zeroed, [](char each) { return '0' <= each && each <= '9'; }, '0');
  return zeroed == shard_name(0, 0);
}

// Those by which a loader takes a folder for a model or an adapter.
bool is_entry_name(std::string_view name) {
  return name == single_name || name == index_name || name == adapter_weights_name;
}

bool is_export_name(std::string_view name) {
  return is_entry_name(name) || is_shard_name(name) || name == config_name ||
         name == generation_name || name == adapter_config_name ||
         std::ranges::count(vocabulary_names, name) > 0 ||
         std::ranges::count(tokenizer_settings_names, name) > 0;
}

void add_copy_if_any(const fs::path& folder, std::string_view name, PreparedExport& prepared) {
  const fs::path path = folder / name;
  if (prepared.texts.contains(name) || !has_model_file(path)) return;
  if (gguf::is_model_file(folder)) {
    prepared.texts.emplace(name, read_model_text(path));
    return;
  }
  const BinaryFile original(path);
  std::string bytes(original.size_bytes(), '\0');
  original.read(0, std::as_writable_bytes(std::span(bytes)));
  prepared.texts.emplace(name, std::move(bytes));
}

// `implied_class` is written into a tokenizer's config that names no class.
void add_tokenizer(const ExportSettings& settings, std::string_view implied_class,
                   PreparedExport& prepared) {
  const fs::path settings_folder = settings.settings_folder.value_or(settings.base_folder);
  const fs::path config_file = settings_folder / tokenizer_config_name;
  const Json original = has_model_file(config_file) ? read_model_json(config_file) : Json();
  Json config = original;
  if (settings.chat_template) {
    const std::string text = read_chat_template(*settings.chat_template);
    prepared.texts.emplace(template_file_name, text);
    // Older programs look for the template only here.
    if (config.contains("chat_template")) config["chat_template"] = text;
  }
  if (config.is_object() && !implied_class.empty()) {
    config.emplace("tokenizer_class", implied_class);
  }
  if (config != original) prepared.texts.emplace(tokenizer_config_name, as_file_text(config));
  for (const std::string_view name : tokenizer_settings_names) {
    add_copy_if_any(settings_folder, name, prepared);
  }
  for (const std::string_view name : vocabulary_names) {
    add_copy_if_any(settings.tokenizer_folder.value_or(settings.base_folder), name, prepared);
  }
}

// In the file from which a loader takes them.
void replace_eos_ids(const std::vector<int32_t>& ids, PreparedExport& prepared) {
  const std::string name(prepared.texts.contains(generation_name) ? generation_name : config_name);
  Json config = parse_json(prepared.texts.at(name), name);
  set_eos_ids(config, ids);
  prepared.texts.at(name) = as_file_text(config);
}

PreparedExport empty_export(const ExportSettings& settings) {
  check_export_folder(settings.base_folder, settings.output);
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(settings.output, missing)) {
    if (is_export_file(entry.path().filename().native()) && entry.is_directory(missing)) {
      throw InputError("{}: is a folder, where a file is to be saved. Move it elsewhere first",
                       entry.path().string());
    }
  }
  return {.output = settings.output, .max_file_bytes = settings.max_file_bytes};
}

// Whether the folder has this export already, but for what is in its one file of weights.
bool differs_only_in(std::string_view weights_name, const PreparedExport& prepared) {
  size_t same = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(prepared.output)) {
    const std::string name = entry.path().filename();
    if (name == weights_name || !is_export_name(name)) continue;
    const auto text = prepared.texts.find(name);
    if (text == prepared.texts.end() || !is_regular_file(entry.symlink_status())) return false;
    std::ostringstream present;
    present << std::ifstream(entry.path(), std::ios::binary).rdbuf();
    if (present.view() != text->second) return false;
    ++same;
  }
  return same == prepared.texts.size();
}

// The files of one export. Whenever it is interrupted, the folder holds the earlier export, or this
// one, or no weights that a loader would take: never a mix.
class ExportFiles {
 public:
  explicit ExportFiles(fs::path output) : output_(std::move(output)) {
    create_folder_durably(output_);
    remove_files(output_, [](std::string_view name) {
      return published_name(name) != name && is_export_name(published_name(name));
    });
  }

  void add_text(std::string_view name, std::string_view text) {
    add(name).write(std::as_bytes(std::span(text)));
  }

  void add_weights(std::string_view name, std::span<const SavedTensor> tensors,
                   const ParameterSource& source) {
    std::vector<TensorHeader> headers;
    headers.reserve(tensors.size());
    for (const SavedTensor& tensor : tensors) {
      headers.push_back(tensor.header);
    }
    SafetensorsWriter writer(add(name), headers);
    for (const SavedTensor& tensor : tensors) {
      write_tensor(tensor, source, writer);
    }
    writer.finish();
  }

  // In the order added, which must end with the file that makes the folder loadable.
  void publish() {
    for (DurableFile& file : files_) {
      file.finish();
    }
    remove_files(output_, is_entry_name);
    remove_files(output_, [&](std::string_view name) {
      return is_export_name(name) && !names_.contains(name);
    });
    for (DurableFile& file : files_) {
      file.publish();
    }
  }

  // For one file of weights, whose other files are there already. The folder stays loadable.
  void publish_weights_alone() { files_.front().publish(); }

 private:
  DurableFile& add(std::string_view name) {
    names_.emplace(name);
    return files_.emplace_back(output_ / name);
  }

  fs::path output_;
  std::set<std::string, std::less<>> names_;
  std::deque<DurableFile> files_;
};

Json model_config(const fs::path& base_folder, const ModelSpec& spec, DType dtype) {
  Json config = read_text_config_json(base_folder);
  if (dtype == DType::f32 && spec.stored_dtype.value_or(dtype) != dtype) {
    config[std::string(stochastic_rounding_key)] = true;
  }
  config.erase("quantization_config");
  config["dtype"] = dtype == DType::bf16 ? "bfloat16" : "float32";
  if (config.contains("torch_dtype")) config["torch_dtype"] = config["dtype"];
  config["vocab_size"] = spec.vocabulary;
  config["tie_word_embeddings"] = spec.head == spec.embedding;
  return config;
}

// Each is then aligned, for readers that map the file.
void put_widest_first(std::vector<SavedTensor>& tensors) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const SavedTensor& tensor) { return size_of(tensor.header.dtype); });
}

void keep_f32_vectors(std::vector<SavedTensor>& tensors, const ParameterSource& source) {
  for (SavedTensor& tensor : tensors) {
    if (tensor.parts.empty()) continue;
    const Parameter& part = tensor.parts.front();
    if (part.is_vector && source.dtype(part) == DType::f32) tensor.header.dtype = DType::f32;
  }
  put_widest_first(tensors);
}

std::vector<std::span<const SavedTensor>> deal_to_files(std::span<const SavedTensor> tensors,
                                                        int64_t max_file_bytes) {
  std::vector<std::span<const SavedTensor>> files;
  while (!tensors.empty()) {
    size_t count = 1;
    for (int64_t bytes = tensors[0].header.size_bytes(); count < tensors.size(); ++count) {
      bytes += tensors[count].header.size_bytes();
      if (bytes > max_file_bytes) break;
    }
    files.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return files;
}

void add_shards(ExportFiles& files, const std::vector<std::span<const SavedTensor>>& shards,
                const ParameterSource& source) {
  std::map<std::string, std::string> file_of;
  int64_t total_bytes = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string name = shard_name(index + 1, shards.size());
    files.add_weights(name, shards[index], source);
    for (const SavedTensor& tensor : shards[index]) {
      file_of[tensor.header.name] = name;
      total_bytes += tensor.header.size_bytes();
    }
  }
  const Json index{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", file_of}};
  files.add_text(index_name, as_file_text(index));
}

// A folder's name has to lead to it from wherever the adapter is loaded.
std::string base_model_name(const ExportSettings& settings) {
  std::error_code ignored;
  if (fs::is_directory(settings.base_name, ignored)) return canonical(settings.base_folder);
  // A GGUF file may be a link, and its other parts are beside that.
  if (gguf::is_model_file(settings.base_name)) {
    return canonical(absolute(settings.base_folder).parent_path()) /
           settings.base_folder.filename();
  }
  return settings.base_name.substr(0, settings.base_name.find('@'));
}

// transformers would take it from config.json, which an adapter's folder does not have.
std::string_view implied_tokenizer_class(const ModelSpec& spec) {
  if (spec.family.starts_with("gemma")) return "GemmaTokenizer";
  if (spec.family == "gpt2") return "GPT2Tokenizer";
  return spec.family.starts_with("qwen") ? "Qwen2Tokenizer" : "";
}

void name_base_model(const ExportSettings& settings, Json& config) {
  config["base_model_name_or_path"] = base_model_name(settings);
  config.erase("revision");
  const size_t at = settings.base_name.find('@');
  if (at != std::string::npos && !has_entry(settings.base_name)) {
    config["revision"] = settings.base_name.substr(at + 1);
  }
}

}  // namespace

ExportSettings export_settings_for(const TextFiles& text, std::string base_name, fs::path output) {
  const bool has_models_settings = text.settings_folder == text.model_folder;
  return {.base_folder = text.model_folder,
          .base_name = std::move(base_name),
          .chat_template = has_models_settings ? text.chat_template : text.find_template(),
          .output = std::move(output),
          .tokenizer_folder = text.tokenizer_folder,
          .settings_folder = text.settings_folder,
          .generation_folder = text.generation_folder};
}

void check_export_folder(const fs::path& base_folder, const fs::path& output) {
  std::error_code ignored;
  if (equivalent(base_folder, output, ignored)) {
    throw InputError("--output: {} is an input, and would be overwritten; name another folder",
                     output.string());
  }
}

bool is_export_file(std::string_view name) {
  return is_export_name(published_name(name));
}

bool holds_export(const fs::path& output) {
  return bytes_of_files(output, is_entry_name) > 0;
}

int64_t export_bytes_in(const fs::path& output) {
  return bytes_of_files(output, is_export_file);
}

int64_t PreparedExport::size_bytes() const {
  int64_t bytes = disk_block_bytes;
  for (const auto& [name, text] : texts) {
    bytes += round_up(std::ssize(text), disk_block_bytes);
  }
  for (const SavedTensor& tensor : tensors) {
    // Its entry is in a header, and may be in an index.
    bytes += tensor.header.size_bytes() + (2 * header_entry_bytes(tensor.header.name));
  }
  return bytes;
}

PreparedExport prepare_model_export(const ExportSettings& settings, const ModelSpec& spec,
                                    DType dtype) {
  PreparedExport prepared = empty_export(settings);
  prepared.texts.emplace(config_name,
                         as_file_text(model_config(settings.base_folder, spec, dtype)));
  add_copy_if_any(settings.generation_folder.value_or(settings.base_folder), generation_name,
                  prepared);
  if (!settings.eos_ids.empty()) replace_eos_ids(settings.eos_ids, prepared);
  add_tokenizer(settings, "", prepared);
  prepared.tensors = lay_out_tensors(spec.parameters, dtype);
  for (SavedTensor& tensor : prepared.tensors) {
    const std::string& published = tensor.parts.front().published_name;
    if (!published.empty()) tensor.header.name = published;
  }
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.ngrams) continue;
    std::ranges::move(lay_out_ngram_table(layer.ngrams->table),
                      std::back_inserter(prepared.tensors));
  }
  put_widest_first(prepared.tensors);
  return prepared;
}

PreparedExport prepare_adapter_export(const ExportSettings& settings, const ModelSpec& spec,
                                      const LoraSettings& lora) {
  if (lora.start) check_export_folder(*lora.start, settings.output);
  PreparedExport prepared = empty_export(settings);
  prepared.is_adapter = true;
  PeftFiles files = lay_out_peft_files(spec, lora, is_multimodal(settings.base_folder));
  prepared.tensors = std::move(files.tensors);
  name_base_model(settings, files.config);
  prepared.texts.emplace(adapter_config_name, as_file_text(files.config));
  if (settings.generation_folder.value_or(settings.base_folder) != settings.base_folder) {
    add_copy_if_any(*settings.generation_folder, generation_name, prepared);
  }
  add_tokenizer(settings, implied_tokenizer_class(spec), prepared);
  return prepared;
}

void write_export(const PreparedExport& prepared, const ParameterSource& source) {
  ExportFiles files(prepared.output);
  const auto shards = deal_to_files(prepared.tensors, prepared.max_file_bytes);
  const bool has_one_file = prepared.is_adapter || shards.size() == 1;
  const std::string_view weights_name = prepared.is_adapter ? adapter_weights_name : single_name;
  if (has_one_file && differs_only_in(weights_name, prepared)) {
    files.add_weights(weights_name, prepared.tensors, source);
    files.publish_weights_alone();
    return;
  }
  for (const auto& [name, text] : prepared.texts) {
    files.add_text(name, text);
  }
  if (has_one_file) {
    files.add_weights(weights_name, prepared.tensors, source);
  } else {
    add_shards(files, shards, source);
  }
  files.publish();
}

void export_model(const ExportSettings& settings, const ModelSpec& spec,
                  const ParameterSource& source, DType dtype) {
  PreparedExport prepared = prepare_model_export(settings, spec, dtype);
  if (settings.keeps_f32_vectors) keep_f32_vectors(prepared.tensors, source);
  write_export(prepared, source);
}

}  // namespace shardlm
