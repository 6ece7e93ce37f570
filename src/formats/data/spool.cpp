#include "formats/data/spool.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "base/host_name.h"
#include "formats/files/durable_file.h"

namespace shardlm {
namespace {

std::filesystem::path spool_folder() {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
}

InputError no_room_to_unpack(const WriteError& error) {
  return InputError("{}. Packed or piped data is copied there; TMPDIR names another folder",
                    error.what());
}

uint64_t own_host_number() {
  const std::string name = own_host_name();
  return checksum_of(std::as_bytes(std::span(name)));
}

}  // namespace

Spool::Spool() : folder_(spool_folder()) {
  // NFS has no O_TMPFILE.
  std::string name = folder_ / "shardlm-XXXXXX";
  writer_ = Descriptor(mkostemp(name.data(), O_CLOEXEC));
  if (!writer_.is_open() || unlink(name.c_str()) != 0) {
    throw no_room_to_unpack(WriteError(folder_, {errno, std::generic_category()}));
  }
  open_reader();
}

void Spool::open_reader() {
  reader_.emplace(fmt::format("/proc/self/fd/{}", writer_.number()));
}

Spool::Address Spool::address() const {
  struct stat status{};
  check_system(fstat(writer_.number(), &status), "look at the spool");
  return {own_host_number(), getpid(), writer_.number(), status.st_dev, status.st_ino};
}

void Spool::share_first_of(std::span<const Address> addresses) {
  for (const Address& other : addresses) {
    if (other.host != own_host_number()) continue;
    // In another container the same numbers may be those of any file.
    const std::string path = fmt::format("/proc/{}/fd/{}", other.process, other.descriptor);
    const Descriptor found(open(path.c_str(), O_PATH | O_CLOEXEC));
    struct stat status{};
    if (fstat(found.number(), &status) != 0 || status.st_nlink != 0 ||
        status.st_dev != other.device || status.st_ino != other.inode) {
      continue;
    }
    if (other.process == getpid()) return;
    const std::string own_path = fmt::format("/proc/self/fd/{}", found.number());
    writer_ =
        Descriptor(check_system(open(own_path.c_str(), O_WRONLY | O_CLOEXEC), "share a spool"));
    open_reader();
    return;
  }
}

bool Spool::is_in_memory() const {
  struct statfs system{};
  check_system(fstatfs(writer_.number(), &system), "look at the spool");
  return system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC;
}

void Spool::append(std::string_view bytes) {
  try {
    write_all(writer_.number(), std::as_bytes(std::span(bytes)), folder_);
  } catch (const WriteError& error) {
    throw no_room_to_unpack(error);
  }
  size_bytes_ += std::ssize(bytes);
}

}  // namespace shardlm
