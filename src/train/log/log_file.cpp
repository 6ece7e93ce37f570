#include "train/log/log_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

namespace shardlm {

LogFile::LogFile(std::filesystem::path path, int64_t kept_bytes)
    : path_(std::move(path)),
      size_bytes_(kept_bytes),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail(errno);
  if (ftruncate(descriptor_, size_bytes_) != 0) {
    const int error = errno;
    close(descriptor_);
    fail(error);
  }
}

LogFile::~LogFile() {
  close(descriptor_);
}

void LogFile::append(std::string_view bytes) {
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(descriptor_, rest.data(), rest.size()));
    if (written < 0) {
      const int error = errno;
      std::ignore = ftruncate(descriptor_, size_bytes_);
      fail(error);
    }
    rest.remove_prefix(written);
  }
  size_bytes_ += std::ssize(bytes);
}

void LogFile::sync() {
  if (fsync(descriptor_) != 0) fail(errno);
}

void LogFile::fail(int error) const {
  throw std::system_error(error, std::generic_category(), "cannot write " + path_.string());
}

}  // namespace shardlm
