#include "formats/hub/cache.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/integers.h"
#include "formats/json/json_file.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// Files are made under such a name and then renamed, so that no process sees half of one.
fs::path temporary_beside(const fs::path& path) {
  fs::create_directories(path.parent_path());
  return path.parent_path() / (".tmp" + std::to_string(std::random_device()()));
}

std::string folder_name(std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return "models--" + id;
}

// A cache that we may only read can do without its marks.
void leave_mark(const fs::path& mark) {
  std::error_code ignored;
  fs::create_directories(mark.parent_path(), ignored);
  std::ofstream(mark).close();
}

// A listing that is missing, damaged or of a later format tells us nothing.
FileState state_in_listing(const fs::path& path, const std::string& file) {
  std::ifstream stream(path);
  Json listing = Json::parse(stream, nullptr, /*allow_exceptions=*/false);
  if (!listing.is_object() || listing["format_version"] != 1 || !listing["files"].is_object()) {
    return FileState::unknown;
  }
  return listing["files"].contains(file) ? FileState::wanted : FileState::absent;
}

constexpr size_t longest_id_part = 96;
constexpr size_t longest_file_name = 200;

bool is_word_letter(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
         (letter >= '0' && letter <= '9') || letter == '_';
}

bool is_id_part(std::string_view part) {
  const auto is_allowed = [](char letter) {
    return is_word_letter(letter) || letter == '-' || letter == '.';
  };
  return !part.empty() && part.size() <= longest_id_part && is_word_letter(part.front()) &&
         is_word_letter(part.back()) && std::ranges::all_of(part, is_allowed) &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos;
}

bool is_id(std::string_view id) {
  const size_t slash = id.find('/');
  return is_id_part(id.substr(0, slash)) &&
         (slash == std::string_view::npos || is_id_part(id.substr(slash + 1)));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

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

HubCache::HubCache(const fs::path& root, const std::string& id) : folder_(root / folder_name(id)) {}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit_hash(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  if (!is_commit_hash(commit)) return std::nullopt;
  return commit;
}

void HubCache::record_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  const fs::path temporary = temporary_beside(ref);
  if (!(std::ofstream(temporary) << commit << std::flush)) {
    const std::error_code cause(errno, std::generic_category());
    fs::remove(temporary);
    throw fs::filesystem_error("cannot write", ref, cause);
  }
  fs::rename(temporary, ref);
}

FileState HubCache::state(const std::string& commit, const std::string& file) const {
  if (fs::exists(snapshot(commit) / file)) return FileState::cached;
  // A link whose blob was deleted.
  if (fs::is_symlink(snapshot(commit) / file)) return FileState::wanted;
  if (fs::exists(folder_ / ".no_exist" / commit / file)) return FileState::absent;
  return state_in_listing(folder_ / "trees" / (commit + ".json"), file);
}

void HubCache::record_absent(const std::string& commit, const std::string& file) const {
  leave_mark(folder_ / ".no_exist" / commit / file);
}

bool HubCache::has_doubts(const std::string& commit) const {
  return fs::exists(folder_ / ".ask_again" / commit);
}

void HubCache::record_doubts(const std::string& commit, bool are_left) const {
  const fs::path mark = folder_ / ".ask_again" / commit;
  if (are_left) {
    leave_mark(mark);
  } else {
    std::error_code ignored;
    fs::remove(mark, ignored);
  }
}

void HubCache::link(const std::string& commit, const std::string& file,
                    const std::string& etag) const {
  const fs::path link = snapshot(commit) / file;
  const fs::path temporary = temporary_beside(link);
  fs::create_symlink(blob(etag).lexically_relative(link.parent_path()), temporary);
  fs::rename(temporary, link);
}

fs::path HubCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path HubCache::blob(const std::string& etag) const {
  return folder_ / "blobs" / etag;
}

fs::path HubCache::lock_folder() const {
  return folder_.parent_path() / ".locks" / folder_.filename();
}

fs::path HubCache::lock_file(const std::string& etag) const {
  return lock_folder() / (etag + ".lock");
}

fs::path HubCache::use_lock_file(const std::string& commit, std::string gguf_file) const {
  std::ranges::replace(gguf_file, '/', '+');
  return lock_folder() / fmt::format("{}-{}.use", commit, gguf_file);
}

std::optional<HubName> HubName::parse(std::string_view text) {
  const size_t at = text.find('@');
  HubName name{.id = std::string(text.substr(0, at))};
  if (at != std::string_view::npos) name.revision = text.substr(at + 1);
  if (const size_t colon = name.id.find(':'); colon != std::string::npos) {
    name.tag = name.id.substr(colon + 1);
    name.id.erase(colon);
    if (!is_inner_path(name.tag)) return std::nullopt;
  }
  if (!is_id(name.id) || !is_inner_path(name.revision)) return std::nullopt;
  return name;
}

bool is_inner_path(std::string_view name) {
  const std::string enclosed = "/" + std::string(name) + "/";
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  const auto is_within = [&](const char* part) { return enclosed.find(part) != std::string::npos; };
  return name.size() <= longest_file_name && std::ranges::none_of(name, is_control) &&
         !is_within("//") && !is_within("/./") && !is_within("/../");
}

bool is_commit_hash(std::string_view text) {
  return is_hex(text, 40);
}

bool is_sha256(std::string_view text) {
  return is_hex(text, 64);
}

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
  return fmt::format("{:02x}", fmt::join(sum, ""));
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
