// An open file, read at explicit offsets from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace shardlm {

// It reads instead of mapping: mapped pages would count as the process's memory, and a file that
// shrinks or a network mount that fails would end the process with a signal.
class BinaryFile {
 public:
  // Throws InputError unless `path` is a readable, regular file.
  explicit BinaryFile(std::filesystem::path path);
  BinaryFile(const BinaryFile&) = delete;
  BinaryFile& operator=(const BinaryFile&) = delete;
  ~BinaryFile();

  const std::filesystem::path& path() const { return path_; }
  int64_t size_bytes() const { return size_bytes_; }
  int descriptor() const { return descriptor_; }

  // Fills `target`, or throws InputError.
  void read(int64_t offset, std::span<std::byte> target) const;
  // Up to `count` bytes; fewer at the file's end.
  std::string read_text(int64_t offset, size_t count) const;

 private:
  std::filesystem::path path_;
  int64_t size_bytes_;
  int descriptor_;
};

}  // namespace shardlm
