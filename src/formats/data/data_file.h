// A file of training data: JSON Lines, a JSON array, CSV, TSV or plain text, any of them
// compressed, or Parquet.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "formats/data/csv_rows.h"
#include "formats/data/data_text.h"
#include "formats/data/row.h"
#include "formats/data/row_index.h"

namespace shardlm {

// Safe to use from several threads. Every InputError names the file and, if it can, the line.
class DataFile {
 public:
  // Indexes the file, which must have at least one row unless it `may_be_empty`.
  explicit DataFile(const std::filesystem::path& path, ColumnChoices choices = {},
                    const Unpacking& unpacking = {}, bool may_be_empty = false);

  // Plain text has passages in the place of rows.
  bool is_plain_text() const { return is_plain_text_; }
  int64_t size() const { return index_ ? index_->size() : 0; }
  // Of its text, and of the format that it is taken for. It must have rows.
  uint64_t checksum() const;

  DataRow row(int64_t index) const;

  // A few kilobytes that end, where the text allows, before a space between words. Line ends are
  // "\n". The passages make up the whole text, less the white space at its end.
  std::string passage(int64_t index) const;

  // Names a row's first line, or one after it. It reads the file up to there.
  std::string where(int64_t index, int64_t lines_on = 0) const;

 private:
  Json parse_json_row(const std::string& bytes, int64_t index) const;

  ColumnChoices choices_;
  DataText file_;
  bool is_plain_text_ = false;
  std::optional<CsvTable> table_;
  std::optional<RowIndex> index_;
};

}  // namespace shardlm
