#include "formats/files/contested_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <string>
#include <system_error>

#include "formats/files/durable_file.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

enum class Claim { ours, anothers, unknown };

class Temporary {
 public:
  Temporary(const fs::path& path, int flags)
      : path_(path),
        descriptor_(open(path.c_str(), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0666)) {}
  Temporary(const Temporary&) = delete;
  Temporary& operator=(const Temporary&) = delete;
  ~Temporary() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  // Negative if it could not be opened.
  int descriptor() const { return descriptor_; }

  Claim claim() const {
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
      return errno == EWOULDBLOCK ? Claim::anothers : Claim::unknown;
    }
    // The last holder may have published or removed the file since we opened it.
    struct stat opened{};
    struct stat named{};
    const bool has_name = fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
                          opened.st_ino == named.st_ino;
    return has_name ? Claim::ours : Claim::anothers;
  }

 private:
  fs::path path_;
  int descriptor_;
};

// Some network file systems report no size at all.
bool lacks_room(const fs::path& path, uintmax_t bytes) {
  std::error_code unknown;
  const fs::space_info room = space(absolute(path).parent_path(), unknown);
  return !unknown && room.capacity > 0 && room.available < bytes;
}

}  // namespace

void write_unless_contested(const fs::path& path,
                            std::initializer_list<std::span<const std::byte>> parts) {
  const auto failure = [&] { return WriteError(path, {errno, std::generic_category()}); };
  const fs::path temporary_path = path.string().append(temporary_suffix);
  const Temporary temporary(temporary_path, O_CREAT);
  if (temporary.descriptor() < 0) throw failure();
  if (temporary.claim() == Claim::anothers) return;

  try {
    if (ftruncate(temporary.descriptor(), 0) != 0) throw failure();
    uintmax_t bytes = 0;
    for (const std::span<const std::byte> part : parts) {
      bytes += part.size();
    }
    if (lacks_room(path, bytes)) unlink(path.c_str());
    // Refusing at once spares the disk's other users a time with no room.
    if (lacks_room(path, bytes)) {
      throw WriteError(path, std::make_error_code(std::errc::no_space_on_device));
    }
    for (const std::span<const std::byte> part : parts) {
      write_all(temporary.descriptor(), part, path);
    }
    if (fsync(temporary.descriptor()) != 0) throw failure();
    rename_durably(temporary_path, path);
  } catch (const WriteError&) {
    unlink(temporary_path.c_str());
    throw;
  }
}

void remove_abandoned(const fs::path& folder, std::string_view suffix) {
  const std::string ending = std::string(suffix).append(temporary_suffix);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.path().native().ends_with(ending) || !entry.is_regular_file(ignored)) continue;
    // Its writer may be just about to lock it.
    const bool is_new = entry.file_size(ignored) == 0 &&
                        entry.last_write_time(ignored) > fs::file_time_type::clock::now() - 1min;
    if (is_new) continue;
    const Temporary temporary(entry.path(), 0);
    if (temporary.descriptor() >= 0 && temporary.claim() == Claim::ours) {
      unlink(entry.path().c_str());
    }
  }
}

}  // namespace shardlm
