#include "formats/model_files.h"

#include <nlohmann/json.hpp>

#include "formats/chat_template_file.h"
#include "formats/gguf/config.h"
#include "formats/gguf/vocabulary.h"

namespace shardlm {
namespace {

bool is_in_gguf(const std::filesystem::path& path) {
  return gguf::is_model_file(path.parent_path());
}

}  // namespace

std::string as_file_text(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

bool has_model_file(const std::filesystem::path& path) {
  if (!is_in_gguf(path)) return has_entry(path);
  const std::string name = path.filename();
  if (name == "config.json" || name == "generation_config.json") return true;
  if (name == template_file_name) {
    return gguf::Header(path.parent_path()).metadata().is_set(gguf::template_key);
  }
  return (name == "tokenizer.json" || name == tokenizer_config_name) &&
         has_vocabulary(gguf::Header(path.parent_path()));
}

std::string read_model_text(const std::filesystem::path& path) {
  if (!is_in_gguf(path)) return read_text_file(path);
  const std::string name = path.filename();
  if (name == "config.json") return as_file_text(read_config(gguf::ModelFile(path.parent_path())));
  const gguf::Header header(path.parent_path());
  if (name == "generation_config.json") return as_file_text(read_generation_config(header));
  if (name == "tokenizer.json") return read_tokenizer(header);
  if (name == tokenizer_config_name) return as_file_text(read_tokenizer_config(header));
  if (name == template_file_name) return read_template(header);
  throw InputError("{}: no such file", path.string());
}

Json read_model_json(const std::filesystem::path& path) {
  return parse_json(read_model_text(path), path.string());
}

JsonObject read_model_object(const std::filesystem::path& path) {
  return JsonObject::parse(read_model_text(path), path.string());
}

}  // namespace shardlm
