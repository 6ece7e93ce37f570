// A blob of the Hugging Face cache while it downloads, and the lock around that.
// What fails to write throws std::filesystem::filesystem_error.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace shardlm {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// Takes the lock that the Python tools take, until the result is closed or this process ends.
// Calls `on_wait` several times a second while another process has it.
OpenFile lock_blob(const std::filesystem::path& lock_file, const std::function<void()>& on_wait);

// Some cluster file systems have no locks, or none across hosts. Writers of one PartialBlob then
// put the same bytes at the same offsets, which wastes time and harms nothing.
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
