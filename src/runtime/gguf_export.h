// Saves a model, with its adapter if it has one, as a GGUF file for llama.cpp and Ollama.
#pragma once

#include <filesystem>
#include <optional>

#include "model/gguf/gguf_tensors.h"
#include "runtime/model.h"

namespace shardlm {

// With no `type`, it is the 16-bit one that loses least. The file appears whole or not at all.
// Throws InputError, before any weights are read, for a model that GGUF cannot describe.
void export_gguf(const ModelSettings& settings, std::optional<GgufFileType> type,
                 const std::filesystem::path& output, bool overwrite, const Console& console);

}  // namespace shardlm
