#include "text/text_files.h"

#include <string>

#include "base/error.h"
#include "formats/chat_template_file.h"
#include "formats/json/json_object.h"
#include "text/tokenizer/settings.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// A tokenizer_config.json may be there for its chat template alone.
bool names_special_tokens(const fs::path& folder) {
  if (has_entry(folder / "special_tokens_map.json")) return true;
  if (!has_entry(folder / tokenizer_config_name)) return false;
  const JsonObject config = JsonObject::read(folder / tokenizer_config_name);
  return config.has("tokenizer_class") || config.has("eos_token") ||
         config.has("added_tokens_decoder");
}

}  // namespace

Tokenizer TextFiles::open_tokenizer() const {
  Tokenizer tokenizer(tokenizer_folder);
  if (settings_folder == tokenizer_folder || settings_folder == model_folder) return tokenizer;
  for (const auto& [id, token] : TokenizerSettings(settings_folder).added_tokens) {
    const std::string content = token.at("content");
    if (tokenizer.encode(content, /*add_special_tokens=*/false).size() == 1) continue;
    throw InputError(
        "{}: the adapter's tokenizer adds the token {}, but has no tokenizer.json; load it with "
        "transformers' AutoTokenizer and call save_pretrained",
        settings_folder.string(), printable(content));
  }
  return tokenizer;
}

std::optional<fs::path> TextFiles::find_template() const {
  return chat_template ? chat_template : find_chat_template(model_folder);
}

ChatTemplate TextFiles::open_template(TemplateClock clock) const {
  const std::optional<fs::path> file = find_template();
  return ChatTemplate(file ? settings_folder : model_folder, file, clock);
}

TextFiles find_text_files(const fs::path& model_folder,
                          const std::optional<fs::path>& adapter_folder,
                          const std::optional<fs::path>& template_file) {
  TextFiles files{model_folder, model_folder, model_folder, model_folder};
  if (adapter_folder) {
    const fs::path& adapter = *adapter_folder;
    if (has_entry(adapter / "tokenizer.json")) files.tokenizer_folder = adapter;
    if (names_special_tokens(adapter)) files.settings_folder = adapter;
    if (has_entry(adapter / "generation_config.json")) files.generation_folder = adapter;
    files.chat_template = find_chat_template(adapter);
  }
  if (template_file) files.chat_template = template_file;
  return files;
}

}  // namespace shardlm
