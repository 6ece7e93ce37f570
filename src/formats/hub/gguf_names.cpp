#include "formats/hub/gguf_names.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cctype>
#include <set>
#include <sstream>

#include "formats/gguf/model_file.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view gguf_suffix = ".gguf";

std::string in_capitals(std::string text) {
  for (char& letter : text) {
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  return text;
}

std::string stem_of(const std::string& file) {
  const auto part = gguf::PartName::parse(file);
  return in_capitals(part ? part->stem : file.substr(0, file.size() - gguf_suffix.size()));
}

}  // namespace

std::vector<std::string> models_among(std::vector<std::string> files) {
  std::erase_if(files, [](const std::string& file) {
    if (!file.ends_with(gguf_suffix) || !is_inner_path(file)) return true;
    const std::string name = in_capitals(fs::path(file).filename());
    const auto part = gguf::PartName::parse(file);
    return (part && part->number != 1) || name.find("MMPROJ") != std::string::npos ||
           name.starts_with("MTP-") || name.starts_with("IMATRIX") ||
           name.ends_with("IMATRIX.GGUF");
  });
  std::ranges::sort(files);
  return files;
}

std::vector<std::string> read_listed_models(const fs::path& list) {
  std::vector<std::string> files;
  std::istringstream lines(read_text_file(list));
  for (std::string line; std::getline(lines, line);) {
    files.push_back(line);
  }
  return models_among(files);
}

std::string tag_of(const std::string& file) {
  const std::string stem = stem_of(file);
  const size_t start = stem.find_last_of("-./") + 1;
  return stem.substr(stem.substr(0, start).ends_with("-UD-") ? start - 3 : start);
}

bool is_named_by(const std::string& file, const std::string& tag) {
  return file == tag || tag_of(file) == in_capitals(tag);
}

std::string describe_tags(const std::vector<std::string>& models) {
  std::set<std::string> tags;
  for (const std::string& file : models) {
    tags.insert(printable(tag_of(file)));
  }
  return fmt::to_string(fmt::join(tags, ", "));
}

std::string choose_gguf(const HubName& name, const std::vector<std::string>& models) {
  if (models.empty())
    throw InputError("{} has no GGUF file of a model; leave out :{}", name.id, name.tag);
  if (std::ranges::count(models, name.tag) > 0) return name.tag;
  const std::string tag = in_capitals(name.tag);
  std::vector<std::string> same;
  std::vector<std::string> similar;
  for (const std::string& file : models) {
    if (tag_of(file) == tag) same.push_back(file);
    const std::string stem = stem_of(file);
    const auto ends_after = [&](char mark) { return stem.ends_with(mark + tag); };
    if (std::ranges::any_of(std::string_view("-._/"), ends_after)) similar.push_back(file);
  }
  const std::vector<std::string>& found = same.empty() ? similar : same;
  if (found.size() == 1) return found.front();
  if (found.empty()) {
    throw InputError("{} has no GGUF file for {}. It has {}", name.id, name.tag,
                     describe_tags(models));
  }
  throw InputError("{} has several GGUF files for {}. Name one, as in {}:{} or {}:{}", name.id,
                   name.tag, name.id, found[0], name.id, found[1]);
}

std::vector<std::string> parts_of(const std::string& first) {
  const auto name = gguf::PartName::parse(first);
  if (!name) return {first};
  std::vector<std::string> parts;
  for (int number = 1; number <= name->count; ++number) {
    parts.push_back(name->with_number(number));
  }
  return parts;
}

}  // namespace shardlm
