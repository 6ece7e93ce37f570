// Writes parameters as the folders that transformers and PEFT load. Each file appears whole or not
// at all, and writing takes a few MiB of memory beyond the largest transposed tensor.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/adapters/lora.h"
#include "model/export/tensor_writer.h"
#include "model/parameters/parameter_source.h"
#include "text/text_files.h"

namespace shardlm {

struct ExportSettings {
  // The model's own folder, from which the config, tokenizer and template are copied.
  std::filesystem::path base_folder;
  // What the user called it: a hub id, or a folder.
  std::string base_name;
  // A Jinja file that replaces the model's chat template.
  std::optional<std::filesystem::path> chat_template;
  std::filesystem::path output;
  // Larger weights are saved as several files, with an index.
  int64_t max_file_bytes = 5'000'000'000;
  // Vectors that the source has in f32 are saved so, whatever the type of the rest.
  bool keeps_f32_vectors = false;

  // An adapter's folder may take the base's place: for the tokenizer's vocabulary, for its
  // settings, and for the generation config.
  std::optional<std::filesystem::path> tokenizer_folder;
  std::optional<std::filesystem::path> settings_folder;
  std::optional<std::filesystem::path> generation_folder;
  // If there are any, they replace the model's.
  std::vector<int32_t> eos_ids;
};

// With the tokenizer and the template that those files name.
ExportSettings export_settings_for(const TextFiles& text, std::string base_name,
                                   std::filesystem::path output);

// Throws InputError if the export would replace the files of the model that it comes from.
void check_export_folder(const std::filesystem::path& base_folder,
                         const std::filesystem::path& output);

// Whether either kind of export writes a file of that name, if only for a while.
bool is_export_file(std::string_view name);

// Whether a loader would take the folder for a model or an adapter.
bool holds_export(const std::filesystem::path& output);

// What the export in that folder takes now, of either kind.
int64_t export_bytes_in(const std::filesystem::path& output);

// All of an export but its weights' values. It needs the base model's folder no more, as an
// n-gram table's files are open.
struct PreparedExport {
  std::filesystem::path output;
  // The configs, the tokenizer and the template, by their files' names.
  std::map<std::string, std::string, std::less<>> texts;
  std::vector<SavedTensor> tensors;
  bool is_adapter = false;
  int64_t max_file_bytes = 0;

  // On the disk, or a little more.
  int64_t size_bytes() const;
};

// Of the spec's parameters. `dtype` is f32 or bf16, but an n-gram table keeps its own.
PreparedExport prepare_model_export(const ExportSettings& settings, const ModelSpec& spec,
                                    DType dtype);

// Of what the AdapterPlan trains, in f32. The spec has been fitted to the adapter.
PreparedExport prepare_adapter_export(const ExportSettings& settings, const ModelSpec& spec,
                                      const LoraSettings& lora);

// Replaces an earlier export of either kind, which stays until the new weights are on the disk.
void write_export(const PreparedExport& prepared, const ParameterSource& source);

// Prepares and writes.
void export_model(const ExportSettings& settings, const ModelSpec& spec,
                  const ParameterSource& source, DType dtype);

}  // namespace shardlm
