// Reads a model's small files, such as config.json. A GGUF file stands for the folder that it was
// converted from, so `model.gguf/config.json` is made from its header.
#pragma once

#include <filesystem>
#include <string>

#include "formats/json/json_object.h"

namespace shardlm {

// As a model's JSON files are saved.
std::string as_file_text(const Json& value);

// As has_entry, read_text_file, read_json_file and JsonObject::read, which any other path gets.
bool has_model_file(const std::filesystem::path& path);
std::string read_model_text(const std::filesystem::path& path);
Json read_model_json(const std::filesystem::path& path);
JsonObject read_model_object(const std::filesystem::path& path);

}  // namespace shardlm
