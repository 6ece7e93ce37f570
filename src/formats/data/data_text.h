// The text of a data file: its own bytes, what gzip or zstd packed, or Parquet's rows as JSON
// Lines.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/data/columns.h"
#include "formats/data/spool.h"
#include "formats/files/binary_file.h"

namespace shardlm {

struct Unpacking {
  // Null: a packed file gets one of its own.
  std::shared_ptr<Spool> spool;
  // May be empty. Told now and then how many of the file's bytes have been unpacked.
  std::function<void(const std::filesystem::path& file, int64_t bytes)> on_progress;
};

// Whether it needs a spool. Throws InputError unless it is a file that can be read many times.
bool is_packed(const std::filesystem::path& file);

// In lower case, and without that of any compression: ".jsonl" for "a.JSONL.gz".
std::string data_extension(const std::filesystem::path& file);

// Throws InputError, with what to do instead, if a text with this start is UTF-16, an archive or
// the like.
void refuse_other_formats(const std::filesystem::path& path, std::string_view start);

// Safe to use from several threads.
class DataText {
 public:
  // Of Parquet, only the columns that have a meaning under `choices` are read. Throws InputError.
  DataText(std::filesystem::path path, const ColumnChoices& choices, const Unpacking& unpacking);

  const std::filesystem::path& path() const { return path_; }
  int64_t size_bytes() const { return size_bytes_; }
  bool is_parquet() const { return is_parquet_; }

  // Up to `count` bytes; fewer at the end.
  std::string read_text(int64_t offset, size_t count) const;

  // "FILE:LINE", or for Parquet "FILE, row LINE".
  std::string name_of_line(int64_t line) const;

 private:
  std::filesystem::path path_;
  int64_t size_bytes_ = 0;
  bool is_parquet_ = false;
  // It is in one of these.
  std::optional<BinaryFile> file_;
  std::shared_ptr<Spool> spool_;
  int64_t spool_offset_ = 0;
};

}  // namespace shardlm
