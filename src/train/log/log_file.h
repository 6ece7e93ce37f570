// A file that grows at its end while others read it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace shardlm {

// Its errors name the file and the cause, such as a full disk.
class LogFile {
 public:
  // Creates the file, or cuts it to its first `kept_bytes`.
  LogFile(std::filesystem::path path, int64_t kept_bytes);
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile();

  // Adds all of `bytes` or, if it throws, none.
  void append(std::string_view bytes);
  // Waits until the file is on the disk.
  void sync();

 private:
  [[noreturn]] void fail(int error) const;

  std::filesystem::path path_;
  int64_t size_bytes_;
  int descriptor_;
};

}  // namespace shardlm
