// Writes parameters as the folders that transformers and PEFT load. Each file appears whole or not
// at all, and writing takes a few MiB of memory beyond the largest transposed tensor.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "model/lora.h"
#include "model/parameter_source.h"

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
};

// Throws InputError if the export would replace the files of the model that it comes from.
void check_export_folder(const std::filesystem::path& base_folder,
                         const std::filesystem::path& output);

// Whether either kind of export writes a file of that name, if only for a while.
bool is_export_file(std::string_view name);

// Removes the files that either kind of export writes, and no others.
void remove_export(const std::filesystem::path& output);

// Both replace an earlier export of either kind, which stays until the new weights are on the disk.

// `source` is asked for the spec's parameters. `dtype` is f32 or bf16.
void export_model(const ExportSettings& settings, const ModelSpec& spec,
                  const ParameterSource& source, DType dtype);

// `source` is asked for each LoraModule's `a` and `b`. They are saved in f32.
void export_adapter(const ExportSettings& settings, const ModelSpec& spec, const LoraSettings& lora,
                    const ParameterSource& source);

}  // namespace shardlm
