#include "formats/data/data_paths.h"

#include <glob.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <regex>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/shell_word.h"
#include "formats/data/data_text.h"
#include "formats/files/characters.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

using Paths = std::vector<fs::path>;

constexpr std::string_view text_format = "text";

bool describes_the_data(const fs::path& file) {
  static const std::regex names(
      R"((readme|licen[sc]e|notice|changelog|citation)(([-_.].*)?\.(md|txt))?|requirements\.txt|)"
      R"((dataset_infos?|dataset_dict|state|config|croissant)\.json)",
      std::regex::icase);
  return std::regex_match(file.filename().string(), names);
}

// Empty for a file that is not data.
std::string_view format_by_name(const fs::path& file) {
  static const std::map<std::string, std::string_view> formats{
      {".json", "JSON"},     {".jsonl", "JSON"},      {".ndjson", "JSON"}, {".csv", "CSV"},
      {".tsv", "CSV"},       {".parquet", "Parquet"}, {".pq", "Parquet"},  {".arrow", "Arrow"},
      {".txt", text_format}, {".md", text_format}};
  const auto found = formats.find(data_extension(file));
  return found == formats.end() || describes_the_data(file) ? std::string_view() : found->second;
}

// So that a run can be resumed whose --output is inside its --data.
bool is_output_of_a_run(const fs::path& folder) {
  return exists(folder / ".shardlm-lock") ||
         (exists(folder / "metrics.jsonl") && exists(folder / "tensorboard"));
}

// Relative to the folder. The hub's cache has links in the place of files.
Paths list_data_files(const fs::path& folder) {
  Paths files;
  try {
    fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink);
    for (; entry != end(entry); ++entry) {
      const std::string name = entry->path().filename();
      const bool is_folder = entry->is_directory();
      // Spark and archivers start the names of their own files with an underscore.
      if (name.starts_with('.') || name.starts_with('_') ||
          (is_folder && is_output_of_a_run(entry->path()))) {
        entry.disable_recursion_pending();
      } else if (!is_folder && !format_by_name(name).empty()) {
        files.push_back(entry->path().lexically_relative(folder));
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError("{}: cannot be read: {}",
                     (error.path1().empty() ? folder : error.path1()).string(),
                     error.code().message());
  }
  std::ranges::sort(files, {}, &fs::path::native);
  return files;
}

enum class SplitKind : uint8_t { train, validation, test, unnamed };

// Its kind, and a name that tells it from others of that kind.
using SplitName = std::pair<SplitKind, std::string>;

// By the words that Hugging Face's datasets looks for.
SplitName split_of(const fs::path& file) {
  static const std::regex keyword(
      "(?:^|[-._0-9])(?:(train|training)|(validation|valid|dev|val)|(test|testing|eval|evaluation))"
      "(?:$|[-._0-9])",
      std::regex::icase);
  static const std::regex numbered_shard("(.*)-[0-9]+-of-[0-9]+.*");
  // The last part of the path has the last word, as in training-data/test.jsonl.
  for (fs::path path = file; !path.empty(); path = path.parent_path()) {
    const std::string name = path.filename();
    std::smatch words;
    if (!std::regex_search(name, words, keyword)) continue;
    const size_t kind = words[1].matched ? 0 : 1 + (words[2].matched ? 0 : 1);
    std::smatch shard;
    const std::string word =
        std::regex_match(name, shard, numbered_shard) ? shard[1] : words[kind + 1];
    return {static_cast<SplitKind>(kind), path == file ? path.parent_path() / word : path};
  }
  return {SplitKind::unnamed, ""};
}

std::string describe_group(const Paths& files) {
  return files.front().string() +
         (files.size() > 1 ? fmt::format(" and {} more", files.size() - 1) : "");
}

template <class Groups>
std::string describe_groups(const Groups& groups) {
  constexpr size_t most_shown = 6;
  std::vector<std::string> shown;
  for (const auto& [key, files] : groups) {
    if (shown.size() <= most_shown) {
      shown.push_back(shown.size() < most_shown ? describe_group(files) : "...");
    }
  }
  return fmt::to_string(fmt::join(shown, ", "));
}

template <class Groups>
[[noreturn]] void refuse_folder(const fs::path& folder, std::string_view what,
                                const Groups& groups) {
  const Paths& files = groups.begin()->second;
  const std::string first = files.front();
  const std::string pattern =
      files.size() == 1 ? first : first.substr(0, common_start(first, files.back().native())) + '*';
  throw InputError(
      "{}: has {}: {}. Name the files that are meant, or give a pattern in quotes, such as {}",
      folder.string(), what, describe_groups(groups), shell_word((folder / pattern).string()));
}

Paths choose_format(const fs::path& folder, const Paths& files, std::vector<std::string>& notices) {
  std::map<std::string_view, Paths> formats;
  for (const fs::path& file : files)
    formats[format_by_name(file)].push_back(file);
  if (formats.size() > 1 && formats.contains(text_format)) {
    notices.push_back(fmt::format("{}: plain text beside files of rows is left out: {}",
                                  folder.string(), describe_group(formats[text_format])));
    formats.erase(text_format);
  }
  // They may well be the same rows.
  if (formats.size() > 1) refuse_folder(folder, "data in several formats", formats);
  return formats.begin()->second;
}

Paths choose_split(const fs::path& folder, const Paths& files, DataUse use,
                   std::vector<std::string>& notices) {
  std::map<SplitName, Paths> splits;
  for (const fs::path& file : files)
    splits[split_of(file)].push_back(file);
  if (splits.size() == 1) return files;

  const auto has_validation = [](const auto& split) {
    return split.first.first == SplitKind::validation;
  };
  const SplitKind held_out =
      std::ranges::any_of(splits, has_validation) ? SplitKind::validation : SplitKind::test;
  std::map<SplitName, Paths> fitting = splits;
  std::erase_if(fitting, [&](const auto& split) {
    const SplitKind kind = split.first.first;
    return use == DataUse::evaluation ? kind != held_out
                                      : kind != SplitKind::train && kind != SplitKind::unnamed;
  });
  if (fitting.size() != 1) {
    refuse_folder(folder, "several splits or subsets", fitting.empty() ? splits : fitting);
  }
  const auto& [name, chosen] = *fitting.begin();
  splits.erase(name);
  notices.push_back(fmt::format("{}: {} on {}, and not on {}", folder.string(),
                                use == DataUse::training ? "training" : "evaluating",
                                describe_group(chosen), describe_groups(splits)));
  return chosen;
}

Paths shards_in(const fs::path& folder, DataUse use, std::vector<std::string>& notices) {
  Paths files = list_data_files(folder);
  if (files.empty()) {
    throw InputError(
        "{}: is a folder with no file named .parquet, .jsonl, .json, .csv, .tsv or .txt",
        folder.string());
  }
  files = choose_split(folder, choose_format(folder, files, notices), use, notices);
  for (fs::path& file : files)
    file = folder / file;
  return files;
}

Paths matches_of(const fs::path& pattern, std::vector<std::string>& notices) {
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> owner(&found, globfree);
  // Its own order would follow the locale.
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  Paths files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::erase_if(files, describes_the_data);
  if (files.empty()) throw InputError("{}: no such file, and no data matches it", pattern.string());
  std::ranges::sort(files, {}, &fs::path::native);

  std::map<SplitKind, Paths> kinds;
  for (const fs::path& file : files)
    kinds[split_of(file).first].push_back(file);
  if (kinds.size() > 1) {
    notices.push_back(fmt::format("{}: joins what look like different splits: {}", pattern.string(),
                                  describe_groups(kinds)));
  }
  return files;
}

}  // namespace

DataPaths find_data_files(std::span<const fs::path> paths, DataUse use) {
  DataPaths data;
  for (const fs::path& given : paths) {
    std::error_code unreadable;
    const bool is_pattern =
        given.native().find_first_of("*?[") != std::string::npos && !exists(given, unreadable);
    const Paths matches = is_pattern ? matches_of(given, data.notices) : Paths{given};
    for (const fs::path& path : matches) {
      const Paths files =
          is_directory(path, unreadable) ? shards_in(path, use, data.notices) : Paths{path};
      for (const fs::path& file : files)
        data.files.push_back({file, matches.size() > 1 || files.size() > 1});
    }
  }
  return data;
}

}  // namespace shardlm
