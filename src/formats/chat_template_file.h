// The two places where a folder may keep its chat template.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

constexpr std::string_view template_file_name = "chat_template.jinja";
constexpr std::string_view tokenizer_config_name = "tokenizer_config.json";

// The Jinja file, or else the tokenizer's config if that has a template.
std::optional<std::filesystem::path> find_chat_template(const std::filesystem::path& folder);

// The text of a Jinja file, or the default template of a tokenizer_config.json.
std::string read_chat_template(const std::filesystem::path& file);

}  // namespace shardlm
