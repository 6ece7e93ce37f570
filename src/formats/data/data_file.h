// A file of training data: JSON Lines, a JSON array, CSV, TSV or plain text.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "formats/data/csv_rows.h"
#include "formats/data/row.h"
#include "formats/data/row_index.h"
#include "formats/files/binary_file.h"

namespace shardlm {

// Safe to use from several threads. Every InputError names the file and, if it can, the line.
class DataFile {
 public:
  // Indexes the file, which must have at least one row.
  explicit DataFile(const std::filesystem::path& path, ColumnChoices choices = {});

  // Plain text has passages in the place of rows.
  bool is_plain_text() const { return is_plain_text_; }
  int64_t size() const { return index_->size(); }

  DataRow row(int64_t index) const;

  // A few kilobytes that end, where the text allows, before a space between words. Line ends are
  // "\n". The passages make up the whole text, less the white space at its end.
  std::string passage(int64_t index) const;

  // "FILE:LINE" of a row's start, or of a line after it. It reads the file up to there.
  std::string where(int64_t index, int64_t lines_on = 0) const;

 private:
  Json parse_json_row(const std::string& bytes, int64_t index) const;

  BinaryFile file_;
  ColumnChoices choices_;
  bool is_plain_text_ = false;
  std::optional<CsvTable> table_;
  std::optional<RowIndex> index_;
};

}  // namespace shardlm
