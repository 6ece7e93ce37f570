// Files that appear whole or not at all, even if the process is killed or the power fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <system_error>

namespace shardlm {

// Ends the name of a file that is not yet published.
inline constexpr std::string_view temporary_suffix = ".partial";

// What a file's size is rounded up to, on the usual file systems.
inline constexpr int64_t disk_block_bytes = 4096;

// The file system refused a change. The message names the path, the cause and any remedy.
class WriteError : public std::runtime_error {
 public:
  WriteError(const std::filesystem::path& path, std::error_code cause);
};

// Throws a WriteError that names `path`.
void write_all(int descriptor, std::span<const std::byte> bytes, const std::filesystem::path& path);

// It grows under a temporary name, which is removed unless it is published. Throws WriteError.
class DurableFile {
 public:
  explicit DurableFile(std::filesystem::path path);
  DurableFile(const DurableFile&) = delete;
  DurableFile& operator=(const DurableFile&) = delete;
  ~DurableFile();

  void write(std::span<const std::byte> bytes);
  // Ends the writing, and waits until the bytes are on the disk.
  void finish();
  // Finishes, and replaces whatever had the name.
  void publish();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  bool is_published_ = false;
};

// The name that a DurableFile's temporary would have been given in the end, or else `name` itself.
std::string_view published_name(std::string_view name);

void write_durably(const std::filesystem::path& path, std::string_view bytes);
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);
// Also creates the folders above it. It may exist already.
void create_folder_durably(const std::filesystem::path& folder);

// Removes the chosen files of a folder, which need not exist, but nothing in folders below it.
void remove_files(const std::filesystem::path& folder,
                  const std::function<bool(std::string_view name)>& is_chosen);

// The room that removing them would free.
int64_t bytes_of_files(const std::filesystem::path& folder,
                       const std::function<bool(std::string_view name)>& is_chosen);

}  // namespace shardlm
