// A model's config.json. A multimodal model nests its text model's settings in it, and only those
// are of use here.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "formats/json/json_object.h"

namespace shardlm {

// What the text model's config.json would hold if it were published alone.
Json read_text_config_json(const std::filesystem::path& folder);
JsonObject read_text_config(const std::filesystem::path& folder);

bool is_multimodal(const std::filesystem::path& folder);

// The model_type of the multimodal models around such a text model, or "".
std::string_view multimodal_type_of(std::string_view text_type);

// `ids` is one id or a list. A model with n-gram embeddings hashes its first, which so stays first.
void set_eos_ids(Json& config, const Json& ids);

}  // namespace shardlm
