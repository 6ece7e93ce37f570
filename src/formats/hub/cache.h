// One model's part of the Hugging Face cache, laid out as the huggingface_hub package does it:
//
//   models--OWNER--NAME/blobs/ETAG              a file's bytes
//                       snapshots/COMMIT/FILE   a link to its blob
//                       refs/REVISION           the commit that a branch or tag was last seen at
//                       .no_exist/COMMIT/FILE   the commit has no such file
//                       trees/COMMIT.json       all of the commit's files; we only read these
//                       .ask_again/COMMIT       ours alone: a file got a 404 that proves nothing
//                       .gguf/COMMIT.txt        ours alone: the names of the commit's GGUF files
//                       .gguf/COMMIT/FILE       ours alone: the start of one, for its header
//   .locks/models--OWNER--NAME/ETAG.lock        held while that blob downloads
//                              COMMIT-FILE.use  ours alone: shared by the jobs that use a model
//   blobs/HA/HASH                               a file that huggingface_hub shares among
//                                               repositories, whose blobs link to it
//
// What fails to write throws std::filesystem::filesystem_error.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace shardlm {

enum class FileState {
  cached,
  // The hub has it, and we do not.
  wanted,
  // The hub does not have it.
  absent,
  unknown,
};

class HubCache {
 public:
  HubCache(const std::filesystem::path& root, const std::string& id);

  std::optional<std::string> commit_of(const std::string& revision) const;
  void record_commit(const std::string& revision, const std::string& commit) const;

  FileState state(const std::string& commit, const std::string& file) const;
  void record_absent(const std::string& commit, const std::string& file) const;
  bool has_doubts(const std::string& commit) const;
  void record_doubts(const std::string& commit, bool are_left) const;
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path gguf_folder() const { return folder_ / ".gguf"; }
  std::filesystem::path blob(const std::string& etag) const;
  std::filesystem::path lock_folder() const;
  std::filesystem::path lock_file(const std::string& etag) const;
  // For the model in that GGUF file, or else in the snapshot's other files.
  std::filesystem::path use_lock_file(const std::string& commit, std::string gguf_file = {}) const;

 private:
  std::filesystem::path folder_;
};

// The hub's names become paths in the cache, so all are checked first.
struct HubName {
  // "owner/name", or "name" for the oldest models.
  std::string id;
  // A branch, a tag or a commit.
  std::string revision = "main";
  // Picks one of the repository's GGUF files, by its type or its name.
  std::string tag{};

  // Reads "ID", with ":TAG" and then "@REVISION" if it has them.
  static std::optional<HubName> parse(std::string_view text);
};

// Whether `name` stays below the folder that it is appended to.
bool is_inner_path(std::string_view name);

bool is_commit_hash(std::string_view text);
bool is_sha256(std::string_view text);

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// Takes the lock that the Python tools take, until the result is closed or this process ends.
// Calls `on_wait` several times a second while another process has it.
OpenFile lock_blob(const std::filesystem::path& lock_file, const std::function<void()>& on_wait);

// A blob while it downloads. Some cluster file systems have no locks, or none across hosts. Writers
// of one PartialBlob then put the same bytes at the same offsets, which wastes time and harms
// nothing.
class PartialBlob {
 public:
  // Goes on from what an earlier download left.
  explicit PartialBlob(std::filesystem::path blob);

  // How much of the blob is on disk, finished or not.
  static int64_t stored_bytes(const std::filesystem::path& blob);

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  std::string sha256() const;

  // Either of these ends the download.
  void publish();
  void discard();

 private:
  void hash(std::string_view bytes);

  std::filesystem::path blob_;
  std::filesystem::path path_;
  OpenFile file_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> digest_;
  int64_t size_ = 0;
};

}  // namespace shardlm
