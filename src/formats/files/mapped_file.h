// A whole file as read-only memory that the page cache backs.
#pragma once

#include <cstddef>
#include <span>

#include "formats/files/binary_file.h"

namespace shardlm {

// The process gets a signal for touching what a file has lost, so unless the file is one of our own
// that is never written in place, fetch() must come before each use.
class MappedFile {
 public:
  // The second reads no page but those that are asked for.
  enum class Access { whole, scattered };

  // Throws InputError. The file is not empty, and need not stay open.
  explicit MappedFile(const BinaryFile& file, Access access = Access::whole);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<std::byte> bytes() const { return bytes_; }

  // Starts to read in a part, and does not wait.
  static void foresee(std::span<std::byte> part);
  // Reads in a part. False means that touching it would raise a signal.
  static bool fetch(std::span<std::byte> part);

 private:
  std::span<std::byte> bytes_;
};

}  // namespace shardlm
