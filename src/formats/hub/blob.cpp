#include "formats/hub/blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/format.h>
#include <array>
#include <cerrno>
#include <thread>

#include "base/error.h"
#include "base/integers.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds lock_poll_interval{100};

[[noreturn]] void throw_errno(const fs::path& path) {
  const std::error_code cause(errno, std::generic_category());
  throw fs::filesystem_error("cannot write", path, cause);
}

// No mode of fopen() creates a file without either emptying it or forcing appends.
OpenFile open_or_create(const fs::path& path) {
  fs::create_directories(path.parent_path());
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) throw_errno(path);
  OpenFile file(fdopen(descriptor, "r+"), std::fclose);
  invariant(file != nullptr, "an open descriptor becomes a stream");
  return file;
}

fs::path partial_path(const fs::path& blob) {
  return blob.string() + ".incomplete";
}

}  // namespace

OpenFile lock_blob(const fs::path& lock_file, const std::function<void()>& on_wait) {
  while (true) {
    OpenFile file = open_or_create(lock_file);
    const int descriptor = fileno(file.get());
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) {
      // Some versions of Python's filelock delete the file as they let go of it.
      struct stat status{};
      if (fstat(descriptor, &status) == 0 && status.st_nlink > 0) return file;
    } else if (errno != EWOULDBLOCK && errno != EINTR) {
      return file;  // This file system has no locks: see PartialBlob.
    }
    on_wait();
    std::this_thread::sleep_for(lock_poll_interval);
  }
}

PartialBlob::PartialBlob(fs::path blob)
    : blob_(std::move(blob)),
      path_(partial_path(blob_)),
      file_(open_or_create(path_)),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  invariant(digest_ && EVP_DigestInit(digest_.get(), EVP_sha256()) == 1, "OpenSSL has SHA-256");
  std::string buffer(mebibyte, '\0');
  while (const ssize_t count = pread(fileno(file_.get()), buffer.data(), buffer.size(), size_)) {
    if (count < 0) throw_errno(path_);
    hash(std::string_view(buffer).substr(0, count));
  }
}

int64_t PartialBlob::stored_bytes(const fs::path& blob) {
  for (const fs::path& path : {partial_path(blob), blob}) {
    std::error_code missing;
    const auto bytes = static_cast<int64_t>(fs::file_size(path, missing));
    if (!missing) return bytes;
  }
  return 0;
}

void PartialBlob::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fileno(file_.get()), bytes.data(), bytes.size(), size_);
    if (count < 0) throw_errno(path_);
    hash(bytes.substr(0, count));
    bytes.remove_prefix(count);
  }
}

void PartialBlob::hash(std::string_view bytes) {
  invariant(EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size()) == 1, "hashing works");
  size_ += std::ssize(bytes);
}

std::string PartialBlob::sha256() const {
  const decltype(digest_) copy(EVP_MD_CTX_dup(digest_.get()), EVP_MD_CTX_free);
  std::array<unsigned char, 32> sum{};
  invariant(copy && EVP_DigestFinal(copy.get(), sum.data(), nullptr) == 1, "hashing works");
  std::string text;
  for (const unsigned char byte : sum) {
    text += fmt::format("{:02x}", byte);
  }
  return text;
}

void PartialBlob::publish() {
  // A blob is trusted from here on, so a power cut must not leave it hollow.
  if (fdatasync(fileno(file_.get())) != 0 && errno != EINVAL) throw_errno(path_);
  std::error_code error;
  fs::rename(path_, blob_, error);
  if (error && !fs::exists(blob_)) throw fs::filesystem_error("cannot rename", path_, error);
}

void PartialBlob::discard() {
  fs::remove(path_);
}

}  // namespace shardlm
