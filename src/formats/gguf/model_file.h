// A model in one GGUF file, or in several parts of which the first has the metadata.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/header.h"

namespace shardlm::gguf {

// Whether a model's path is such a file, and not a folder. Ollama's files have no suffix.
bool is_model_file(const std::filesystem::path& model);

// "model-00002-of-00003.gguf"
struct PartName {
  std::string stem;
  int number = 0;
  int count = 0;

  static std::optional<PartName> parse(std::string_view name);
  std::string with_number(int other) const;
};

class ModelFile {
 public:
  // Reads the headers alone. Throws InputError if one is damaged, or a part is missing.
  explicit ModelFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return parts_.front(); }
  const std::vector<std::filesystem::path>& parts() const { return parts_; }
  const Header& header() const { return header_; }
  const JsonObject& metadata() const { return header_.metadata(); }

  // Of all the parts.
  const TensorEntries& tensors() const { return tensors_; }
  // Null if there is none.
  const TensorEntry* find(std::string_view name) const;

  // Throws InputError if a part lacks some of its tensors' bytes.
  void require_whole() const;

 private:
  Header header_;
  std::vector<std::filesystem::path> parts_;
  TensorEntries tensors_;
};

}  // namespace shardlm::gguf
