#include "formats/hub/inventory.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <fstream>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "formats/files/characters.h"
#include "formats/files/folder_entries.h"
#include "formats/gguf/model_file.h"
#include "formats/hub/cache.h"
#include "formats/hub/gguf_names.h"
#include "formats/hub/snapshot.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view model_folder_prefix = "models--";

std::string start_of_file(const fs::path& path) {
  std::string start(mebibyte, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), mebibyte).gcount());
  return start;
}

// Of the GGUF model that the file is a part of, or else empty.
std::string first_part_of(const std::string& file) {
  const auto part = gguf::PartName::parse(file);
  std::string first = part ? part->with_number(1) : file;
  return models_among({first}).empty() ? "" : first;
}

class RepositoryScan {
 public:
  explicit RepositoryScan(const fs::path& folder) : cache_(folder.parent_path(), id_of(folder)) {
    found_.id = id_of(folder);
    found_.folder = folder;
  }

  CachedRepository run() && {
    walk(found_.folder);
    group_files();
    add_empty_revisions();
    assign_leftovers();
    for (CachedModel& model : found_.models) {
      model.name = name_for(model);
    }
    std::ranges::sort(found_.models, {}, &CachedModel::name);
    return std::move(found_);
  }

 private:
  static std::string id_of(const fs::path& folder) {
    std::string id = folder.filename().native().substr(model_folder_prefix.size());
    const size_t slash = id.find("--");
    return slash == std::string::npos ? id : id.replace(slash, 2, "/");
  }

  // Everything else goes by what this finds, and it enters no linked folder.
  void walk(const fs::path& path) {
    std::error_code gone;
    const fs::file_status status = fs::symlink_status(path, gone);
    if (fs::is_directory(status)) {
      found_.folders.insert(path);
      for (const fs::path& entry : entries_of(path)) {
        walk(entry);
      }
      return;
    }
    const uintmax_t bytes = fs::is_regular_file(status) ? fs::file_size(path, gone) : 0;
    found_.files[path] = {gone ? 0 : static_cast<int64_t>(bytes), fs::is_symlink(status)};
    if (!fs::is_symlink(status) || path.parent_path() != found_.folder / "blobs") return;
    const fs::path target = target_of(path);
    if (is_shared_blob(found_.folder.parent_path(), target) &&
        !fs::is_directory(fs::symlink_status(target, gone)) && !found_.files.contains(target)) {
      walk(target);
    }
  }

  // The file, and those of the repository that it leads to.
  PathSet chain_from(fs::path path) const {
    PathSet chain;
    while (found_.files.contains(path) && chain.insert(path).second) {
      path = target_of(path);
    }
    return chain;
  }

  CachedModel& model_at(const std::string& commit, const std::string& gguf_file) {
    const auto known = std::ranges::find_if(found_.models, [&](const CachedModel& model) {
      return model.commit == commit && model.gguf_file == gguf_file;
    });
    if (known != found_.models.end()) return *known;
    return found_.models.emplace_back(CachedModel{.commit = commit, .gguf_file = gguf_file});
  }

  void group_files() {
    for (auto& [path, file] : found_.files) {
      const fs::path inner = path.lexically_relative(found_.folder);
      const std::string area = *inner.begin();
      const std::string below = inner.lexically_relative(area);
      const size_t slash = below.find('/');
      if (area == "refs" && file.bytes > 0) std::ifstream(path) >> found_.refs[below];
      if (area == "blobs") found_.leftovers.merge(chain_from(path));
      // Branches, listings and marks are too small to count.
      if (area == "refs" || area == "trees" || (area == ".gguf" && slash == std::string::npos)) {
        file.bytes = 0;
      }
      if (slash == std::string::npos) continue;

      const std::string commit = below.substr(0, slash);
      const std::string name = below.substr(slash + 1);
      if (area == "snapshots") {
        for (const fs::path& link : chain_from(path)) {
          found_.files.at(link).is_finished = true;
          model_at(commit, first_part_of(name)).files.insert(link);
        }
      } else if (area == ".gguf") {
        const std::string first = first_part_of(name.substr(0, name.rfind(".gguf") + 5));
        if (!first.empty()) model_at(commit, first).files.insert(path);
      }
    }
  }

  // All that is left of one whose download or removal was cut short.
  void add_empty_revisions() {
    const auto add = [this](const std::string& commit) {
      const bool has_model = std::ranges::count(found_.models, commit, &CachedModel::commit) > 0;
      if (is_commit_hash(commit) && !has_model) model_at(commit, "");
    };
    std::ranges::for_each(std::views::values(found_.refs), add);
    for (const fs::path& folder : found_.folders) {
      if (folder.parent_path() == found_.folder / "snapshots") add(folder.filename());
    }
  }

  // Nothing records whose an unfinished blob is. A GGUF model's starts like our copy of its header,
  // and the others are taken to be those of every snapshot that lacks its weights.
  void assign_leftovers() {
    const auto drop_owned = [this] {
      for (const CachedModel& model : found_.models) {
        std::erase_if(found_.leftovers,
                      [&](const auto& blob) { return model.files.contains(blob); });
      }
    };
    drop_owned();
    for (CachedModel& model : found_.models) {
      if (!model.gguf_file.empty()) settle_gguf(model);
    }
    drop_owned();
    for (CachedModel& model : found_.models) {
      if (model.gguf_file.empty()) settle_folder(model);
    }
    drop_owned();
  }

  bool has_bytes(const fs::path& path) const {
    const auto file = found_.files.find(path);
    return file != found_.files.end() && file->second.bytes > 0;
  }

  void settle_gguf(CachedModel& model) const {
    bool is_whole = true;
    bool is_begun = false;
    for (const std::string& part : parts_of(model.gguf_file)) {
      const fs::path file = cache_.snapshot(model.commit) / part;
      is_begun = is_begun || model.files.contains(file);
      std::error_code missing;
      if (fs::exists(file, missing)) continue;
      is_whole = false;
      const fs::path header = cache_.gguf_folder() / model.commit / part;
      for (const fs::path& blob : found_.leftovers) {
        if (!has_bytes(header) || !has_bytes(blob) || blob.extension() != ".incomplete") continue;
        if (!start_of_file(header).starts_with(start_of_file(blob))) continue;
        model.files.insert(blob);
        is_begun = true;
      }
    }
    if (!is_begun) model.state = ModelState::config_only;
    if (is_whole) model.state = ModelState::whole;
  }

  void settle_folder(CachedModel& model) const {
    const fs::path snapshot = cache_.snapshot(model.commit);
    const auto is_there = [](const fs::path& path) {
      std::error_code missing;
      return fs::exists(path, missing);
    };
    const bool is_intact = !model.files.empty() && std::ranges::all_of(model.files, is_there);
    const bool has_config = is_there(snapshot / config_file);
    if (is_intact && has_config && has_all_weights(snapshot)) {
      model.state = ModelState::whole;
    } else if (!found_.leftovers.empty()) {
      model.files.insert(found_.leftovers.begin(), found_.leftovers.end());
    } else if (is_intact && !is_there(snapshot / weights_file) &&
               !is_there(snapshot / index_file)) {
      const bool has_no_more = model.files == chain_from(snapshot / config_file);
      model.state = has_no_more ? ModelState::config_only : ModelState::other_files;
    }
  }

  // One damaged model must not hide the rest, nor keep itself from being removed.
  static bool has_all_weights(const fs::path& snapshot) {
    try {
      return has_weights(snapshot);
    } catch (const std::runtime_error&) {
      return false;
    }
  }

  std::string revision_of(const std::string& commit) const {
    std::string revision = commit;
    for (const auto& [name, known] : std::views::reverse(found_.refs)) {
      if (known == commit && revision != "main") revision = name;
    }
    return revision;
  }

  // The file's name, where the hub or the cache has another with the same tag.
  std::string tag_for(const CachedModel& model) const {
    const fs::path list = cache_.gguf_folder() / (model.commit + ".txt");
    std::vector<std::string> files;
    try {
      if (found_.files.contains(list)) files = read_listed_models(list);
    } catch (const InputError&) {
      return model.gguf_file;
    }
    for (const CachedModel& other : found_.models) {
      if (other.commit == model.commit && !other.gguf_file.empty())
        files.push_back(other.gguf_file);
    }
    const std::string tag = tag_of(model.gguf_file);
    const auto is_rival = [&](const std::string& file) {
      return file != model.gguf_file && tag_of(file) == tag;
    };
    return tag.empty() || std::ranges::any_of(files, is_rival) ? model.gguf_file : tag;
  }

  // The id alone stands for the whole repository, so only a model that is all of it may have it.
  std::string name_for(const CachedModel& model) const {
    const std::string revision = revision_of(model.commit);
    const std::string suffix = revision == "main" ? "" : "@" + revision;
    if (!model.gguf_file.empty()) return fmt::format("{}:{}{}", found_.id, tag_for(model), suffix);
    // We record the branch only once its download is done.
    const bool is_unnamed = found_.refs.empty() && model.state != ModelState::whole;
    const bool is_alone = found_.models.size() == 1 && found_.leftovers.empty();
    return is_alone && (suffix.empty() || is_unnamed) ? found_.id : found_.id + "@" + revision;
  }

  HubCache cache_;
  CachedRepository found_;
};

}  // namespace

std::string_view name_of(ModelState state) {
  return std::array{"whole", "partial", "config only", "other files", "elsewhere"}.at(
      static_cast<size_t>(state));
}

CachedSize CachedRepository::size() const {
  CachedSize sum;
  for (const CachedFile& file : std::views::values(files)) {
    sum.add(file);
  }
  return sum;
}

CachedSize CachedRepository::size_of(const PathSet& paths) const {
  CachedSize sum;
  for (const fs::path& path : paths) {
    sum.add(files.at(path));
  }
  return sum;
}

CachedSize Inventory::size() const {
  CachedRepository all;
  for (const CachedRepository& repository : repositories) {
    all.files.insert(repository.files.begin(), repository.files.end());
  }
  return all.size();
}

Inventory take_inventory(const fs::path& cache) {
  std::error_code error;
  const fs::directory_iterator trial(cache, error);
  if (error == std::errc::no_such_file_or_directory) return {cache};
  if (error) {
    throw InputError("cannot read the cache at {} ({})", escaped_name(cache.native()),
                     error.message());
  }
  Inventory inventory{fs::canonical(cache)};
  for (const fs::path& folder : entries_of(inventory.root)) {
    if (folder.filename().native().starts_with(model_folder_prefix) &&
        (fs::is_symlink(folder, error) || fs::is_directory(folder, error))) {
      inventory.repositories.push_back(RepositoryScan(folder).run());
    }
  }
  std::ranges::sort(inventory.repositories, {}, [](const CachedRepository& repository) {
    return std::pair(lower_case(repository.id), repository.id);
  });
  return inventory;
}

std::string escaped_name(std::string_view name) {
  const std::string quoted = fmt::format("{:?}", name);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace shardlm
