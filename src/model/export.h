// Writes parameters as the folders that transformers and PEFT load. Each file appears whole or not
// at all, and writing takes a few MiB of memory beyond the largest transposed tensor.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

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
};

// `source` is asked for the spec's parameters. `dtype` is f32 or bf16.
void export_model(const ExportSettings& settings, const ModelSpec& spec,
                  const ParameterSource& source, DType dtype);

// `source` is asked for each LoraModule's `a` and `b`. They are saved in f32.
void export_adapter(const ExportSettings& settings, const ModelSpec& spec, const LoraSettings& lora,
                    const ParameterSource& source);

}  // namespace shardlm
