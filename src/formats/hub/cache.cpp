#include "formats/hub/cache.h"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "formats/hub/name.h"
#include "formats/json/json_file.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// Files are made under such a name and then renamed, so that no process sees half of one.
fs::path temporary_beside(const fs::path& path) {
  fs::create_directories(path.parent_path());
  return path.parent_path() / (".tmp" + std::to_string(std::random_device()()));
}

std::string folder_name(std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return "models--" + id;
}

// A cache that we may only read can do without its marks.
void leave_mark(const fs::path& mark) {
  std::error_code ignored;
  fs::create_directories(mark.parent_path(), ignored);
  std::ofstream(mark).close();
}

// A listing that is missing, damaged or of a later format tells us nothing.
FileState state_in_listing(const fs::path& path, const std::string& file) {
  std::ifstream stream(path);
  Json listing = Json::parse(stream, nullptr, /*allow_exceptions=*/false);
  if (!listing.is_object() || listing["format_version"] != 1 || !listing["files"].is_object()) {
    return FileState::unknown;
  }
  return listing["files"].contains(file) ? FileState::wanted : FileState::absent;
}

}  // namespace

HubCache::HubCache(const fs::path& root, const std::string& id) : folder_(root / folder_name(id)) {}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit_hash(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  if (!is_commit_hash(commit)) return std::nullopt;
  return commit;
}

void HubCache::record_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  const fs::path temporary = temporary_beside(ref);
  if (!(std::ofstream(temporary) << commit << std::flush)) {
    const std::error_code cause(errno, std::generic_category());
    fs::remove(temporary);
    throw fs::filesystem_error("cannot write", ref, cause);
  }
  fs::rename(temporary, ref);
}

FileState HubCache::state(const std::string& commit, const std::string& file) const {
  if (fs::exists(snapshot(commit) / file)) return FileState::cached;
  // A link whose blob was deleted.
  if (fs::is_symlink(snapshot(commit) / file)) return FileState::wanted;
  if (fs::exists(folder_ / ".no_exist" / commit / file)) return FileState::absent;
  return state_in_listing(folder_ / "trees" / (commit + ".json"), file);
}

void HubCache::record_absent(const std::string& commit, const std::string& file) const {
  leave_mark(folder_ / ".no_exist" / commit / file);
}

bool HubCache::has_doubts(const std::string& commit) const {
  return fs::exists(folder_ / ".ask_again" / commit);
}

void HubCache::record_doubts(const std::string& commit, bool are_left) const {
  const fs::path mark = folder_ / ".ask_again" / commit;
  if (are_left) {
    leave_mark(mark);
  } else {
    std::error_code ignored;
    fs::remove(mark, ignored);
  }
}

void HubCache::link(const std::string& commit, const std::string& file,
                    const std::string& etag) const {
  const fs::path link = snapshot(commit) / file;
  const fs::path temporary = temporary_beside(link);
  fs::create_symlink(blob(etag).lexically_relative(link.parent_path()), temporary);
  fs::rename(temporary, link);
}

fs::path HubCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path HubCache::blob(const std::string& etag) const {
  return folder_ / "blobs" / etag;
}

fs::path HubCache::lock_file(const std::string& etag) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (etag + ".lock");
}

}  // namespace shardlm
