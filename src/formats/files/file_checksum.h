// The checksum of a whole file, which is read a piece at a time.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/checksum.h"
#include "base/integers.h"
#include "formats/files/binary_file.h"

namespace shardlm {

inline uint64_t checksum_of_file(const BinaryFile& file) {
  uint64_t checksum = 0;
  for (int64_t offset = 0; offset < file.size_bytes(); offset += mebibyte) {
    const std::string piece = file.read_text(offset, mebibyte);
    checksum = checksum_of(std::as_bytes(std::span(piece)), checksum);
  }
  return checksum;
}

}  // namespace shardlm
