#include "serve/prefixes/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <utility>

#include "base/checksum.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/integers.h"
#include "formats/files/binary_file.h"
#include "formats/files/durable_file.h"

namespace shardlm::serve {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A file is this, and then its bytes.
struct PieceHeader {
  std::array<char, 8> magic{'s', 'h', 'a', 'r', 'd', 'l', 'm', 'P'};
  uint64_t version = 1;
  // Seeded by the file's name, so that no file passes for another.
  uint64_t checksum = 0;

  bool operator==(const PieceHeader&) const = default;
};
constexpr int64_t piece_header_bytes = sizeof(PieceHeader);

PieceHeader header_for(std::string_view name, std::span<const std::byte> bytes) {
  return {.checksum = checksum_of(bytes, checksum_of(std::as_bytes(std::span(name))))};
}

int64_t room_for(uintmax_t file_bytes) {
  return round_up(static_cast<int64_t>(file_bytes), disk_block_bytes);
}

// What the disk can give, and still leave some for its other users.
int64_t spare_bytes(const fs::path& folder) {
  const fs::space_info disk = space(folder);
  // Some network file systems report no size at all.
  if (disk.capacity == 0) return INT64_MAX;
  return static_cast<int64_t>(disk.available) -
         std::min(static_cast<int64_t>(disk.capacity / 20), 1024 * mebibyte);
}

}  // namespace

PrefixFiles::PrefixFiles(PrefixCacheSettings settings)
    : settings_(std::move(settings)),
      // One of our own, so that nothing else is ever counted or removed.
      folder_(settings_.folder / fmt::format("prefixes-{}", geteuid())) {
  writer_.post([this] {
    try {
      take_stock();
      make_room(0, fs::file_time_type::max());
    } catch (const std::exception& error) {
      report("cannot be written", error.what());
    }
  });
}

PrefixFiles::~PrefixFiles() {
  std::promise<void> reached;
  writer_.post([&] { reached.set_value(); });
  reached.get_future().wait();
}

bool PrefixFiles::has(const std::string& name) const {
  // The folder may once have been open to others.
  struct stat status{};
  return lstat((folder_ / name).c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
         status.st_uid == geteuid();
}

std::future<std::optional<PrefixFiles::Bytes>> PrefixFiles::read(const std::string& name,
                                                                 int64_t bytes) {
  const auto task = std::make_shared<std::packaged_task<std::optional<Bytes>()>>(
      [this, name, bytes] { return read_now(name, bytes); });
  readers_.post([task] { (*task)(); });
  return task->get_future();
}

std::optional<PrefixFiles::Bytes> PrefixFiles::read_now(const std::string& name, int64_t bytes) {
  if (!is_private() || !has(name)) return std::nullopt;
  try {
    const BinaryFile file(folder_ / name);
    if (file.size_bytes() == piece_header_bytes + bytes) {
      PieceHeader header;
      Bytes contents(bytes);
      file.read(0, std::as_writable_bytes(std::span(&header, 1)));
      file.read(piece_header_bytes, contents);
      // The KV cache will have it, and the next file can reuse the memory.
      posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
      if (header == header_for(name, contents)) return contents;
    }
    report("has a damaged file", file.path().string());
  } catch (const std::exception& error) {
    report("cannot be read", error.what());
  }
  std::error_code ignored;
  remove(folder_ / name, ignored);
  return std::nullopt;
}

// Whoever else could write there could change replies, and whoever could read could recover
// prompts.
bool PrefixFiles::is_private() const {
  struct stat status{};
  return lstat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() &&
         ((status.st_mode & (S_IRWXG | S_IRWXO)) == 0 || chmod(folder_.c_str(), S_IRWXU) == 0);
}

void PrefixFiles::report(std::string_view fault, std::string_view cause) {
  const std::scoped_lock lock(mutex_);
  if (!reported_.insert(fault).second) return;
  settings_.log(fmt::format("warning: the prefix cache {}, so some prompts will be read again: {}",
                            fault, cause));
}

void PrefixFiles::restamp(std::vector<Stamped> files) {
  writer_.post([this, files = std::move(files)] {
    if (!is_private()) return;
    std::error_code absent;
    for (const auto& [name, stamp] : files) {
      last_write_time(folder_ / name, stamp, absent);
    }
  });
}

void PrefixFiles::write(Stamped file, Bytes bytes) {
  backlog_ += room_for(piece_header_bytes + bytes.size());
  {
    const std::scoped_lock lock(mutex_);
    being_written_.insert(file.name);
  }
  writer_.post([this, file = std::move(file), bytes = std::move(bytes)] {
    try {
      write_now(file, bytes);
    } catch (const std::exception& error) {
      report("cannot be written", error.what());
    }
    const std::scoped_lock lock(mutex_);
    being_written_.erase(file.name);
    backlog_ -= room_for(piece_header_bytes + bytes.size());
  });
}

bool PrefixFiles::is_being_written(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return being_written_.contains(name);
}

// Nothing waits for the disk: what a power cut leaves of a file fails its checksum.
void PrefixFiles::write_now(const Stamped& file, std::span<const std::byte> bytes) {
  // Other servers may use the folder too, and anyone may have removed it.
  if (std::chrono::steady_clock::now() >= next_stock_taking_ || !is_private()) take_stock();
  const int64_t needed = room_for(piece_header_bytes + bytes.size());
  if (!make_room(needed, file.stamp)) return;
  const fs::path path = folder_ / file.name;
  const fs::path temporary = fmt::format("{}.{}{}", path.string(), getpid(), temporary_suffix);
  try {
    const Descriptor output(
        open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (!output.is_open()) throw WriteError(temporary, {errno, std::generic_category()});
    const PieceHeader header = header_for(file.name, bytes);
    write_all(output.number(), std::as_bytes(std::span(&header, 1)), path);
    write_all(output.number(), bytes, path);
    last_write_time(temporary, file.stamp);
    rename(temporary, path);
  } catch (const std::exception&) {
    unlink(temporary.c_str());
    throw;
  }
  room_bytes_ -= needed;
}

void PrefixFiles::take_stock() {
  create_directories(settings_.folder);
  if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    throw WriteError(folder_, {errno, std::generic_category()});
  if (!is_private()) throw InputError("{} is not a folder of this user's alone", folder_.string());
  by_age_.clear();
  int64_t used = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    std::error_code gone;
    const uintmax_t bytes = entry.file_size(gone);
    if (gone) continue;
    by_age_.push_back({{entry.path().filename(), entry.last_write_time(gone)}, room_for(bytes)});
    used += by_age_.back().bytes;
    // Or else a clock that was wrong would keep it for ever.
    if (Stamped& file = by_age_.back().file; file.stamp > fs::file_time_type::clock::now() + 1h) {
      file.stamp = fs::file_time_type::clock::now() - 24h;
      last_write_time(entry.path(), file.stamp, gone);
    }
  }
  std::ranges::sort(by_age_, std::greater{}, [](const Entry& entry) { return entry.file.stamp; });
  const int64_t spare = spare_bytes(folder_);
  room_bytes_ = std::min(settings_.limit_bytes - used, spare);
  if (spare < -used) report("is on a full disk", folder_.string());
  next_stock_taking_ = std::chrono::steady_clock::now() + 10s;
}

bool PrefixFiles::make_room(int64_t bytes, fs::file_time_type stamp) {
  for (bool is_fresh = false; room_bytes_ < bytes;) {
    if (by_age_.empty()) {
      if (std::exchange(is_fresh, true)) return false;
      take_stock();
      continue;
    }
    const Entry& oldest = by_age_.back();
    if (oldest.file.stamp >= stamp) return false;
    const fs::path path = folder_ / oldest.file.name;
    // It may have been used since.
    if (std::error_code gone; last_write_time(path, gone) <= oldest.file.stamp) {
      remove(path);
      room_bytes_ += oldest.bytes;
    }
    by_age_.pop_back();
  }
  return true;
}

}  // namespace shardlm::serve
