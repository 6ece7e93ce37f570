#include "formats/hub/use_locks.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>

namespace shardlm {
namespace {

namespace fs = std::filesystem;

Descriptor open_lock(const fs::path& lock_file, int flags) {
  std::error_code shown_by_open;
  if ((flags & O_CREAT) != 0) fs::create_directories(lock_file.parent_path(), shown_by_open);
  const int number = open(lock_file.c_str(), flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
  if (number < 0 && shown_by_open) errno = shown_by_open.value();
  return Descriptor(number);
}

bool is_contested(const Descriptor& lock, int kind) {
  return flock(lock.number(), kind | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

void hold_until_exit(const fs::path& lock_file) {
  static std::mutex mutex;
  static std::map<fs::path, Descriptor> held;
  Descriptor lock = open_lock(lock_file, O_RDONLY | O_CREAT);
  if (!lock.is_open() || TEMP_FAILURE_RETRY(flock(lock.number(), LOCK_SH)) != 0) return;
  const std::scoped_lock guard(mutex);
  held[lock_file] = std::move(lock);
}

std::optional<Descriptor> try_to_lock_alone(const fs::path& lock_file) {
  // NFS locks a file in this way only for a writer. But another user's job may have made it.
  Descriptor lock = open_lock(lock_file, O_RDWR | O_CREAT);
  if (!lock.is_open()) lock = open_lock(lock_file, O_RDONLY | O_CREAT);
  if (!lock.is_open()) {
    const std::error_code cause(errno, std::generic_category());
    throw fs::filesystem_error("cannot lock", lock_file, cause);
  }
  if (is_contested(lock, LOCK_EX)) return std::nullopt;
  return lock;
}

bool is_locked_alone(const fs::path& lock_file) {
  const Descriptor lock = open_lock(lock_file, O_RDONLY);
  return lock.is_open() && is_contested(lock, LOCK_SH);
}

}  // namespace shardlm
