#include "formats/files/durable_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <cerrno>
#include <string>
#include <utility>
#include <vector>

#include "base/integers.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

std::string describe(std::error_code cause) {
  switch (cause.value()) {
    case ENOSPC:
      return "the disk is full; free some space";
    case EDQUOT:
      return "the disk quota is used up; free some space";
    case EFBIG:
      return "it is past the limit on a file's size; see ulimit -f";
    default:
      return cause.message();
  }
}

std::error_code last_error() {
  return {errno, std::generic_category()};
}

// Makes the latest change to the name `path` last.
void sync_folder_of(const fs::path& path) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) throw WriteError(folder, last_error());
  const std::error_code error = fsync(descriptor) == 0 ? std::error_code() : last_error();
  close(descriptor);
  // Some network file systems cannot sync a folder, and have no need to.
  if (error && error.value() != EINVAL && error.value() != ENOTSUP) throw WriteError(folder, error);
}

}  // namespace

WriteError::WriteError(const fs::path& path, std::error_code cause)
    : std::runtime_error(fmt::format("{}: cannot be written: {}", path.string(), describe(cause))) {
}

void write_all(int descriptor, std::span<const std::byte> bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw WriteError(path, last_error());
    bytes = bytes.subspan(static_cast<size_t>(count));
  }
}

DurableFile::DurableFile(fs::path path)
    : path_(std::move(path)), temporary_(path_.string().append(temporary_suffix)) {
  // Truncating what a killed process left would write through a link.
  unlink(temporary_.c_str());
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw WriteError(path_, last_error());
}

DurableFile::~DurableFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!is_published_) unlink(temporary_.c_str());
}

void DurableFile::write(std::span<const std::byte> bytes) {
  write_all(descriptor_, bytes, path_);
  // Only a hint: the disk works while the next piece is made, which leaves less for finish().
  if (std::ssize(bytes) >= mebibyte) sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void DurableFile::finish() {
  if (descriptor_ < 0) return;
  // A network file system may report a full disk only in one of these.
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) {
    throw WriteError(path_, last_error());
  }
}

void DurableFile::publish() {
  finish();
  rename_durably(temporary_, path_);
  is_published_ = true;
}

std::string_view published_name(std::string_view name) {
  if (name.ends_with(temporary_suffix)) name.remove_suffix(temporary_suffix.size());
  return name;
}

void write_durably(const fs::path& path, std::string_view bytes) {
  DurableFile file(path);
  file.write(std::as_bytes(std::span(bytes)));
  file.publish();
}

void rename_durably(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) throw WriteError(to, error);
  sync_folder_of(to);
}

void create_folder_durably(const fs::path& folder) {
  std::error_code error;
  if (folder.empty() || is_directory(folder, error)) return;
  if (folder.has_relative_path()) create_folder_durably(folder.parent_path());
  create_directory(folder, error);
  if (error) throw WriteError(folder, error);
  sync_folder_of(folder);
}

void remove_files(const fs::path& folder, const std::function<bool(std::string_view)>& is_chosen) {
  std::error_code error;
  std::vector<fs::path> chosen;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (is_chosen(entry.path().filename().native()) && !entry.is_directory(error)) {
      chosen.push_back(entry.path());
    }
  }
  for (const fs::path& path : chosen) {
    fs::remove(path, error);
    if (error) throw WriteError(path, error);
  }
}

int64_t bytes_of_files(const fs::path& folder,
                       const std::function<bool(std::string_view)>& is_chosen) {
  std::error_code error;
  int64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (!is_chosen(entry.path().filename().native())) continue;
    const auto size = static_cast<int64_t>(entry.file_size(error));
    if (!error) bytes += size;
  }
  return bytes;
}

}  // namespace shardlm
