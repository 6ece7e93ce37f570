#include "formats/files/binary_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

InputError unreadable(const std::filesystem::path& path, int error) {
  return InputError("{}: cannot be read: {}", path.string(),
                    std::generic_category().message(error));
}

int64_t regular_file_size(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_status state = status(path, error);
  if (state.type() == std::filesystem::file_type::not_found) {
    const bool is_link = is_symlink(path, error);
    throw InputError("{}: {}", path.string(), is_link ? "is a broken link" : "no such file");
  }
  if (!error && !is_regular_file(state)) {
    throw InputError("{}: is not a regular file", path.string());
  }
  const uintmax_t size = file_size(path, error);
  if (error) throw unreadable(path, error.value());
  return static_cast<int64_t>(size);
}

}  // namespace

BinaryFile::BinaryFile(std::filesystem::path path)
    : path_(std::move(path)),
      size_bytes_(regular_file_size(path_)),
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw unreadable(path_, errno);
}

BinaryFile::~BinaryFile() {
  close(descriptor_);
}

void BinaryFile::read(int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = pread(descriptor_, target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw unreadable(path_, errno);
    if (count == 0) {
      throw InputError(
          "{}: was truncated after it was opened. Put it back as it was, or start again",
          path_.string());
    }
    offset += count;
    target = target.subspan(static_cast<size_t>(count));
  }
}

std::string BinaryFile::read_text(int64_t offset, size_t count) const {
  std::string text(std::min<size_t>(count, size_bytes_ - offset), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace shardlm
