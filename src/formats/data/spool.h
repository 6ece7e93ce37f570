// Room on disk for the text of packed data files, so that their rows can be read in any order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "base/descriptor.h"
#include "formats/files/binary_file.h"

namespace shardlm {

// A file that only its user can open. It has no name, so it goes with its last process however that
// ends.
class Spool {
 public:
  // How another process finds it. All zeros: there is none.
  struct Address {
    uint64_t host = 0;
    int64_t process = 0;
    int64_t descriptor = 0;
    uint64_t device = 0;
    uint64_t inode = 0;
  };

  // In $TMPDIR, or else in /var/tmp, which unlike /tmp is on a disk. Throws InputError.
  Spool();

  Address address() const;
  // For an empty spool: moves to the first of these that this process can reach. All who share a
  // spool must append the same bytes, and none then has to wait for another.
  void share_first_of(std::span<const Address> addresses);

  const std::filesystem::path& folder() const { return folder_; }
  bool is_in_memory() const;
  int64_t size_bytes() const { return size_bytes_; }

  // Throws InputError if there is no room.
  void append(std::string_view bytes);
  // From any thread.
  void read(int64_t offset, std::span<std::byte> target) const { reader_->read(offset, target); }

 private:
  void open_reader();

  std::filesystem::path folder_;
  Descriptor writer_;
  std::optional<BinaryFile> reader_;
  int64_t size_bytes_ = 0;
};

}  // namespace shardlm
