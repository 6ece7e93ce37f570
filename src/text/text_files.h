// Where the files for text are, for a model that may have an adapter. What an adapter was trained
// with is saved beside it, and takes the place of the model's.
#pragma once

#include <filesystem>
#include <optional>

#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

struct TextFiles {
  std::filesystem::path model_folder;
  // Has the tokenizer's file, unless there is none.
  std::filesystem::path tokenizer_folder;
  // Has the tokenizer_config.json that names the special tokens.
  std::filesystem::path settings_folder;
  // Has generation_config.json, or else is the model's.
  std::filesystem::path generation_folder;
  // A file to use in place of the model's template.
  std::optional<std::filesystem::path> chat_template;

  // That, or else the model's, if it has one.
  std::optional<std::filesystem::path> find_template() const;

  // Each throws InputError if there is none, or one that is damaged.
  Tokenizer open_tokenizer() const;
  ChatTemplate open_template(TemplateClock clock = TemplateClock::running) const;
};

// `template_file` comes before the adapter's and the model's.
TextFiles find_text_files(const std::filesystem::path& model_folder,
                          const std::optional<std::filesystem::path>& adapter_folder = {},
                          const std::optional<std::filesystem::path>& template_file = {});

}  // namespace shardlm
