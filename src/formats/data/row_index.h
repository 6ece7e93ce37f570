// Where a file's rows lie. The file is read once, a window at a time, and then a row at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>

#include "base/integers.h"
#include "formats/data/data_text.h"

namespace shardlm {

constexpr int64_t max_row_bytes = 16 * mebibyte;

// The next bytes of a file: a row, or something between rows.
struct ScannedSpan {
  size_t size = 0;
  bool is_row = false;
};

// Measures the span with which `rest` starts, or throws InputError. `rest` has at least
// `scanner_lookahead` bytes unless the file ends there. A span that takes all of it is measured
// again, with more.
using Scanner = std::function<ScannedSpan(std::string_view rest)>;
constexpr size_t scanner_lookahead = size_t{64} * 1024;

// Both count from 1.
struct TextPosition {
  int64_t line = 1;
  int64_t column = 1;
};

// Safe to use from several threads.
class RowIndex {
 public:
  // Scans `file`, which must outlive the index, from `offset` on. Errors name the line.
  RowIndex(const DataText& file, int64_t offset, const Scanner& scan);

  int64_t size() const { return std::ssize(rows_); }
  // Of all that was scanned.
  uint64_t checksum() const { return checksum_; }

  // Throws InputError if the bytes are no longer those that were scanned.
  std::string read(int64_t row) const;

  // For messages: it reads the file up to the row.
  TextPosition position(int64_t row) const { return position_of(rows_.at(row).offset); }

 private:
  struct Entry {
    int64_t offset;
    uint32_t size;
    uint32_t checksum;
  };

  TextPosition position_of(int64_t offset) const;

  const DataText& file_;
  uint64_t checksum_ = 0;
  // A vector would need three times the memory while it grows.
  std::deque<Entry> rows_;
};

}  // namespace shardlm
