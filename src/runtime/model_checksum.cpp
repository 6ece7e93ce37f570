#include "runtime/model_checksum.h"

#include <algorithm>
#include <span>

#include "base/checksum.h"
#include "formats/chat_template_file.h"
#include "formats/files/binary_file.h"
#include "formats/weights/weight_files.h"
#include "model/adapters/lora.h"

namespace shardlm {

ModelChecksum::ModelChecksum(const OpenedModel& model) {
  if (!model.has_random_weights) {
    for (const std::filesystem::path& file : list_weight_files(model.folder)) {
      add_file(file);
    }
  }
  // A GGUF file holds this itself, and the text files.
  add_file(model.folder / "config.json");
}

void ModelChecksum::add_text(const TextFiles& text) {
  add_file(text.generation_folder / "generation_config.json");
  add_file(text.tokenizer_folder / "tokenizer.json");
  add_file(text.settings_folder / tokenizer_config_name);
}

void ModelChecksum::add_adapter(const std::filesystem::path& folder) {
  add_file(folder / adapter_config_name);
  add_file(folder / adapter_weights_name);
}

// To read all the weights would take one host longer than the ranks take to load them. Training
// changes nearly every number of a matrix, which these windows do not miss.
void ModelChecksum::add_file(const std::filesystem::path& path) {
  constexpr int64_t windows = 1024;
  constexpr int64_t window_bytes = 4096;
  if (!has_entry(path)) return;
  const BinaryFile file(path);
  const int64_t stride = std::max(window_bytes, file.size_bytes() / windows);
  value_ += file.size_bytes();
  for (int64_t offset = 0; offset < file.size_bytes(); offset += stride) {
    const std::string window = file.read_text(offset, window_bytes);
    value_ = checksum_of(std::as_bytes(std::span(window)), value_);
  }
}

}  // namespace shardlm
