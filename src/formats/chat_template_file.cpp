#include "formats/chat_template_file.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json/json_member.h"
#include "formats/json/json_object.h"
#include "formats/model_files.h"

namespace shardlm {

std::optional<std::filesystem::path> find_chat_template(const std::filesystem::path& folder) {
  if (auto file = folder / template_file_name; has_model_file(file)) return file;
  auto config = folder / tokenizer_config_name;
  if (has_model_file(config) && read_model_object(config).has("chat_template")) return config;
  return std::nullopt;
}

std::string read_chat_template(const std::filesystem::path& file) {
  if (file.filename() != tokenizer_config_name) return read_model_text(file);
  const Json config = read_model_json(file);
  const Json& saved = member_or_null(config, "chat_template");
  if (saved.is_string()) return saved;
  if (const std::string* source = find_string(saved, "default")) return *source;
  for (const Json& entry : saved) {
    const Json& source = member_or_null(entry, "template");
    if (source.is_string() && member_or_null(entry, "name") == "default") return source;
  }
  throw InputError(
      R"({}: "chat_template" must be a string, or a list with a template named "default")",
      file.string());
}

}  // namespace shardlm
