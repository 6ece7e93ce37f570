// Reads the rows of a CSV or TSV file, as spreadsheets and data frames save them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/data/columns.h"
#include "formats/data/row_index.h"
#include "formats/json/json_file.h"

namespace shardlm {

struct CsvDialect {
  // Unset in a file with one column, where a comma is just text.
  std::optional<char> delimiter;
  // Whether spaces follow each delimiter, as in a file that was typed.
  bool is_spaced = false;
};

class CsvTable {
 public:
  // Looks through a file's first `lines` for one that names the columns of a kind of DataRow.
  static std::optional<CsvTable> find(std::string_view start, int lines,
                                      const ColumnChoices& choices);

  size_t header_offset() const { return header_offset_; }
  size_t column_count() const { return names_.size(); }

  // A Scanner. Empty rows, the header and copies of it are no rows.
  ScannedSpan scan(std::string_view rest) const;

  // An object with a member for each cell that is not empty. Throws InputError.
  Json parse(std::string_view row) const;

 private:
  CsvDialect dialect_;
  std::vector<std::string> names_;
  // As the choices rename them.
  std::vector<std::string> read_as_;
  size_t header_offset_ = 0;
};

}  // namespace shardlm
