#include "formats/gguf/model_file.h"

#include <charconv>
#include <system_error>

namespace shardlm::gguf {

bool is_model_file(const std::filesystem::path& model) {
  std::error_code ignored;
  return is_regular_file(model, ignored);
}

std::optional<PartName> PartName::parse(std::string_view name) {
  constexpr std::string_view example = "-00001-of-00003.gguf";
  if (name.size() < example.size()) return std::nullopt;
  PartName part{.stem = std::string(name.substr(0, name.size() - example.size()))};
  const std::string_view end = name.substr(part.stem.size());
  std::from_chars(&end[1], &end[6], part.number);
  std::from_chars(&end[10], &end[15], part.count);
  if (part.number < 1 || part.number > part.count) return std::nullopt;
  return part.with_number(part.number) == name ? std::optional(part) : std::nullopt;
}

std::string PartName::with_number(int other) const {
  return fmt::format("{}-{:05}-of-{:05}.gguf", stem, other, count);
}

ModelFile::ModelFile(const std::filesystem::path& path)
    : header_(path), parts_{path}, tensors_(header_.tensors()) {
  const int64_t count = metadata().find<int64_t>("split.count").value_or(1);
  if (count <= 1) return;
  const std::optional<PartName> name = PartName::parse(path.filename().native());
  if (!name || name->count != count) {
    throw InputError(
        "{}: is one of {} parts, which are found by their names; the first must end in "
        "-00001-of-{:05}.gguf",
        path.string(), count, count);
  }
  if (name->number != 1) {
    throw InputError("{}: is part {} of {}; give the first, {}", path.string(), name->number, count,
                     name->with_number(1));
  }
  for (int number = 2; number <= count; ++number) {
    const Header part(parts_.emplace_back(path.parent_path() / name->with_number(number)));
    if (part.metadata().get<int64_t>("split.no") != number - 1) {
      part.metadata().refuse("split.no", fmt::format("its name calls for {}", number - 1));
    }
    for (const auto& [tensor, entry] : part.tensors()) {
      if (tensors_.emplace(tensor, entry).second) continue;
      throw InputError("{}: holds {}, as an earlier part does", parts_.back().string(),
                       printable(tensor));
    }
  }
}

const TensorEntry* ModelFile::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

void ModelFile::require_whole() const {
  for (const auto& [name, entry] : tensors_) {
    if (entry.bytes.end <= entry.file->size_bytes()) continue;
    throw InputError("{}: is truncated: it has {} bytes, but {} ends at {}; download it again",
                     entry.file->path().string(), entry.file->size_bytes(), printable(name),
                     entry.bytes.end);
  }
}

}  // namespace shardlm::gguf
