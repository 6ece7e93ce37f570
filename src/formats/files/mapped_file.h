// A whole file as read-only memory that the page cache backs.
#pragma once

#include <cstddef>
#include <span>

#include "formats/files/binary_file.h"

namespace shardlm {

// Only for files of our own that are replaced whole and never written in place, since the process
// gets a signal if one shrinks.
class MappedFile {
 public:
  // Throws InputError. The file is not empty, and need not stay open.
  explicit MappedFile(const BinaryFile& file);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<std::byte> bytes() const { return bytes_; }

  // Reads in a part, if it starts on a page. False means that touching it would raise a signal.
  static bool fetch(std::span<std::byte> part);

 private:
  std::span<std::byte> bytes_;
};

}  // namespace shardlm
