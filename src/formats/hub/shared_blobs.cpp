#include "formats/hub/shared_blobs.h"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <string>

#include "formats/files/folder_entries.h"
#include "formats/hub/cache.h"

namespace shardlm {

std::filesystem::path target_of(const std::filesystem::path& link) {
  std::error_code error;
  const std::filesystem::path target = link.parent_path() / read_symlink(link, error);
  if (error) return {};
  const std::filesystem::path folder = weakly_canonical(target.parent_path(), error);
  return error ? std::filesystem::path() : folder / target.filename();
}

bool is_shared_blob(const std::filesystem::path& root, const std::filesystem::path& path) {
  const std::string hash = path.filename();
  if (!is_sha256(hash) || path != root / "blobs" / hash.substr(0, 2) / hash) return false;
  std::string version;
  std::ifstream(root / "blobs" / ".huggingface-shared-blobs") >> version;
  return version == "1";
}

// The lists of links are only hints: a repository that was copied is on none.
PathSet unused_shared_blobs(const std::filesystem::path& root, PathSet blobs,
                            const PathSet& leaving) {
  for (const std::filesystem::path& repository : entries_of(root)) {
    if (blobs.empty()) break;
    if (repository.filename().native().find("--") == std::string::npos) continue;
    const std::filesystem::path folder = repository / "blobs";
    if (access(folder.c_str(), R_OK | X_OK) != 0 && errno == EACCES) return {};
    for (const std::filesystem::path& link : entries_of(folder)) {
      if (!leaving.contains(link)) blobs.erase(target_of(link));
    }
  }
  return blobs;
}

bool remove_shared_blob(const std::filesystem::path& root, const std::filesystem::path& blob,
                        const PathSet& leaving) {
  const OpenFile lock = lock_blob(blob.string() + ".lock", [] {});
  const std::filesystem::path list = blob.string() + ".refs";
  std::ifstream links(list);
  for (std::string link; std::getline(links, link);) {
    if (!leaving.contains(root / link) && target_of(root / link) == blob) return false;
  }
  std::filesystem::remove(blob);
  std::filesystem::remove(list);
  return true;
}

}  // namespace shardlm
