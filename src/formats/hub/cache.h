// One model's part of the Hugging Face cache, laid out as the huggingface_hub package does it:
//
//   models--OWNER--NAME/blobs/ETAG              a file's bytes
//                       snapshots/COMMIT/FILE   a link to its blob
//                       refs/REVISION           the commit that a branch or tag was last seen at
//                       .no_exist/COMMIT/FILE   the commit has no such file
//                       trees/COMMIT.json       all of the commit's files; we only read these
//                       .ask_again/COMMIT       ours alone: a file got a 404 that proves nothing
//   .locks/models--OWNER--NAME/ETAG.lock
//
// What fails to write throws std::filesystem::filesystem_error.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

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
  std::filesystem::path blob(const std::string& etag) const;
  std::filesystem::path lock_file(const std::string& etag) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace shardlm
