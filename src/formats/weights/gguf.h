// Recognizes llama.cpp's GGUF files, only to say what to use instead.
#pragma once

#include <filesystem>
#include <string_view>

namespace shardlm {

constexpr std::string_view gguf_advice =
    "GGUF files cannot be read. Give the folder or hub id of the model that they were made from, "
    "with config.json and safetensors weights; --weights q4 or q8 quantizes it as it loads";

// These throw InputError: if a path or a hub id has GGUF in its last part, or leads to such a file,
void refuse_gguf_name(const std::filesystem::path& name);
// and if the folder holds one.
void refuse_gguf_folder(const std::filesystem::path& folder);

}  // namespace shardlm
