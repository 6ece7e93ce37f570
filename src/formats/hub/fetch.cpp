#include "formats/hub/fetch.h"

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

class Fetcher {
 public:
  Fetcher(const ModelRequest& request, const HubCache& cache, HubClient& hub,
          const std::string& commit)
      : request_(request), cache_(cache), hub_(hub), commit_(commit) {}

  void fetch_all(std::span<const RemoteFile> files) {
    if (!files.empty()) require_room(files);
    for (const RemoteFile& file : files) {
      const fs::path blob = cache_.blob(file.etag);
      const OpenFile lock = lock_blob(cache_.lock_file(file.etag), [&] {
        report({file.name, PartialBlob::stored_bytes(blob), file.bytes, /*is_waiting=*/true});
      });
      if (!fs::exists(blob)) fetch_blob(file);
      cache_.link(commit_, file.name, file.etag);
    }
  }

 private:
  void require_room(std::span<const RemoteFile> files) const {
    const fs::path folder = cache_.snapshot(commit_);
    fs::create_directories(folder);
    // Read before what is stored, so that another process's progress cannot count against us.
    const fs::space_info space = fs::space(folder);
    double needed_bytes = 0;
    for (const RemoteFile& file : files) {
      needed_bytes += file.bytes - PartialBlob::stored_bytes(cache_.blob(file.etag));
    }
    // Some network file systems report no size at all.
    if (space.capacity > 0 && needed_bytes > space.available) {
      throw InputError(
          "{} needs {:.0f} MiB more in {}, where {} MiB are free. Make room, or set HF_HOME to a "
          "folder on another disk",
          request_.model, needed_bytes / mebibyte, folder.string(), space.available / mebibyte);
    }
  }

  void fetch_blob(const RemoteFile& file) {
    const bool resumes = PartialBlob::stored_bytes(cache_.blob(file.etag)) > 0;
    // The fault may lie in what an earlier run left, so that earns a second try.
    if (try_blob(file) || (resumes && try_blob(file))) return;
    throw InputError(
        "{}: {} arrived with a wrong checksum, and was deleted. Run the command again; if that "
        "fails too, check your proxy and HF_ENDPOINT",
        request_.model, file.name);
  }

  bool try_blob(const RemoteFile& file) {
    PartialBlob blob(cache_.blob(file.etag));
    report({file.name, std::min(blob.size(), file.bytes), file.bytes});
    hub_.download(file, blob.size(), [&](std::string_view bytes) {
      blob.append(bytes);
      report({file.name, blob.size(), file.bytes});
    });
    // Mirrors give small files ETags of their own, so only a SHA-256 can be checked.
    if (blob.size() != file.bytes || (is_sha256(file.etag) && blob.sha256() != file.etag)) {
      blob.discard();
      return false;
    }
    blob.publish();
    return true;
  }

  void report(const DownloadProgress& progress) const {
    if (request_.on_progress) request_.on_progress(progress);
  }

  const ModelRequest& request_;
  const HubCache& cache_;
  HubClient& hub_;
  const std::string& commit_;
};

}  // namespace

void fetch_files(const ModelRequest& request, const HubCache& cache, HubClient& hub,
                 const std::string& commit, std::span<const RemoteFile> files) {
  Fetcher(request, cache, hub, commit).fetch_all(files);
}

}  // namespace shardlm
