#include "formats/hub/removal.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ranges>

#include "base/error.h"
#include "formats/files/file_users.h"
#include "formats/files/folder_entries.h"
#include "formats/hub/cache.h"
#include "formats/hub/selection.h"
#include "formats/hub/snapshot.h"
#include "formats/hub/use_locks.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

void require_changeable(const fs::path& folder) {
  if (faccessat(AT_FDCWD, folder.c_str(), R_OK | W_OK | X_OK, AT_EACCESS) == 0) return;
  const std::error_code cause(errno, std::generic_category());
  throw fs::filesystem_error("cannot change", folder, cause);
}

bool takes_whole_repository(const CacheSelection& selection) {
  const CachedRepository& repository = *selection.repository;
  return selection.model == nullptr ||
         (repository.models.size() == 1 && repository.leftovers.empty());
}

class RemovalPlan {
 public:
  RemovalPlan(const CacheSelection& selection, const std::string& name)
      : repository_(*selection.repository),
        model_(takes_whole_repository(selection) ? nullptr : selection.model),
        root_(repository_.folder.parent_path()),
        cache_(root_, repository_.id),
        name_(escaped_name(name)) {
    for (const CachedModel& model : repository_.models) {
      if (model_ == nullptr || model_ == &model) result_.names.push_back(model.name);
    }
    if (result_.names.empty()) result_.names.push_back(repository_.id);
    choose_files();
  }

  void require_permission() const {
    if (model_ == nullptr) require_changeable(root_);
    std::ranges::for_each(repository_.folders, require_changeable);
    for (const fs::path& blob : shared_blobs_) {
      if (fs::exists(blob)) require_changeable(blob.parent_path());
    }
  }

  // Jobs that start from now on wait for the result to be closed.
  std::vector<Descriptor> lock_out_jobs() const {
    PathSet lock_files;
    for (const CachedModel& model : repository_.models) {
      if (model_ != nullptr && model_ != &model) continue;
      lock_files.insert(cache_.use_lock_file(model.commit, model.gguf_file));
    }
    for (const fs::path& file : entries_of(cache_.lock_folder())) {
      if (file.extension() == ".use" && model_ == nullptr) lock_files.insert(file);
      if (file.extension() != ".lock" || !is_locked_alone(file)) continue;
      refuse("a download into its repository is under way", {fs::weakly_canonical(file)});
    }
    std::vector<Descriptor> locks;
    for (const fs::path& file : lock_files) {
      std::optional<Descriptor> lock = try_to_lock_alone(file);
      if (!lock) refuse("a job is using it", {fs::weakly_canonical(file)});
      locks.push_back(std::move(*lock));
    }
    // Other programs take no lock. The disk would stay full while one has the files.
    PathSet files = leaving_;
    files.insert(shared_blobs_.begin(), shared_blobs_.end());
    if (find_user_of(files)) refuse("its files are open", files);
    return locks;
  }

  // Nothing loads without its config or with a broken link, so every state on the way is seen to
  // be partial. Links outlast their blobs, and branches their links, so that the name still
  // finds what is left.
  CacheRemoval carry_out() && {
    for (const CachedModel& model : repository_.models) {
      const fs::path config = cache_.snapshot(model.commit) / config_file;
      if (leaving_.contains(config)) remove_file(config);
    }
    for (const fs::path& blob : shared_blobs_) {
      const bool is_last = has_one_name(blob);
      count(blob, remove_shared_blob(root_, blob, leaving_) && is_last);
    }
    for (const char* area : {"blobs", ".gguf", ".no_exist", ".ask_again", "trees", "snapshots"}) {
      remove_within(repository_.folder / area);
    }
    remove_within(repository_.folder);
    return std::move(result_);
  }

 private:
  // The folders and files that go whole.
  PathSet doomed_places() const {
    if (model_ == nullptr) return {repository_.folder};
    const std::string& commit = model_->commit;
    if (std::ranges::count(repository_.models, commit, &CachedModel::commit) > 1) return {};
    PathSet places{repository_.folder / "trees" / (commit + ".json"),
                   cache_.gguf_folder() / (commit + ".txt")};
    for (const char* area : {"snapshots", ".gguf", ".no_exist", ".ask_again"}) {
      places.insert(repository_.folder / area / commit);
    }
    for (const auto& [branch, known] : repository_.refs) {
      if (known == commit) places.insert(repository_.folder / "refs" / branch);
    }
    return places;
  }

  void choose_files() {
    const PathSet places = doomed_places();
    const auto is_doomed = [&](const fs::path& path) {
      return std::ranges::any_of(places, [&](const auto& place) { return lies_in(path, place); });
    };
    std::ranges::copy_if(repository_.folders, std::inserter(emptied_, emptied_.end()), is_doomed);
    PathSet in_store;
    for (const auto& [path, file] : repository_.files) {
      if (model_ != nullptr && !model_->files.contains(path) && !is_doomed(path)) continue;
      if (is_needed(path)) {
        count(path, /*is_freed=*/false);
        continue;
      }
      (lies_in(path, repository_.folder) ? leaving_ : in_store).insert(path);
      const fs::path target = file.is_link ? target_of(path) : root_;
      if (!lies_in(target, root_)) result_.had_outside_links = true;
    }
    shared_blobs_ = unused_shared_blobs(root_, in_store, leaving_);
    for (const fs::path& blob : in_store) {
      if (!shared_blobs_.contains(blob)) count(blob, /*is_freed=*/false);
    }
  }

  bool is_needed(const fs::path& path) const {
    return model_ != nullptr && std::ranges::any_of(repository_.models, [&](const auto& other) {
             return &other != model_ && other.files.contains(path);
           });
  }

  [[noreturn]] void refuse(std::string_view cause, const PathSet& files) const {
    const std::optional<FileUser> user = find_user_of(files);
    throw InputError(
        "{} was not removed: {}{}. Let that end, or stop it", name_, cause,
        user ? fmt::format(" ({}, process {})", escaped_name(user->program), user->process) : "");
  }

  static bool has_one_name(const fs::path& file) {
    std::error_code missing;
    return fs::hard_link_count(file, missing) == 1;
  }

  void count(const fs::path& file, bool is_freed) {
    (is_freed ? result_.freed_bytes : result_.shared_bytes) += repository_.files.at(file).bytes;
  }

  void remove_file(const fs::path& file) {
    const bool is_last = has_one_name(file);
    if (fs::remove(file)) count(file, is_last);
    leaving_.erase(file);
  }

  void remove_within(const fs::path& place) {
    const auto is_within = [&](const fs::path& path) { return lies_in(path, place); };
    for (const fs::path& file : PathSet(leaving_)) {
      if (is_within(file)) remove_file(file);
    }
    for (const fs::path& folder : std::views::reverse(emptied_)) {
      std::error_code error;
      if (is_within(folder)) fs::remove(folder, error);
      // One that has gained a file meanwhile stays.
      if (error && error != std::errc::directory_not_empty) {
        throw fs::filesystem_error("cannot remove", folder, error);
      }
    }
    std::erase_if(emptied_, is_within);
  }

  const CachedRepository& repository_;
  // Null if the whole repository goes.
  const CachedModel* model_;
  fs::path root_;
  HubCache cache_;
  std::string name_;
  PathSet leaving_;
  PathSet shared_blobs_;
  PathSet emptied_;
  CacheRemoval result_;
};

}  // namespace

CacheRemoval remove_from_cache(const fs::path& cache, const std::string& name) {
  try {
    const Inventory inventory = take_inventory(cache);
    RemovalPlan plan(select_cached(inventory, name), name);
    plan.require_permission();
    const std::vector<Descriptor> locks = plan.lock_out_jobs();
    return std::move(plan).carry_out();
  } catch (const fs::filesystem_error& error) {
    throw InputError("cannot remove {}: {} cannot be changed ({})", escaped_name(name),
                     escaped_name(error.path1().native()), error.code().message());
  }
}

}  // namespace shardlm
