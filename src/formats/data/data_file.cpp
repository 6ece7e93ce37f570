#include "formats/data/data_file.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "formats/data/json_rows.h"
#include "formats/files/characters.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

constexpr size_t passage_bytes = 4096;
// A spreadsheet may have a title and notes above its header.
constexpr int lines_above_header = 20;

// No token spans the point at which a word's space begins, and few that at which a line ends.
ScannedSpan scan_passage(std::string_view rest) {
  if (rest.size() <= passage_bytes) {
    // Editors differ in the white space that they leave at a file's end.
    const size_t size = trim_end(rest).size();
    return {.size = size > 0 ? size : rest.size(), .is_row = size > 0};
  }
  for (const std::string_view breaks : {" ", "\r\n"}) {
    for (size_t size = passage_bytes; size > passage_bytes / 2; --size) {
      if (breaks.find(rest[size]) != std::string_view::npos && !is_white_space(rest[size - 1])) {
        return {.size = size, .is_row = true};
      }
    }
  }
  const bool splits_line_end = rest.substr(passage_bytes - 1).starts_with("\r\n");
  return {.size = character_start(rest, passage_bytes - (splits_line_end ? 1 : 0)), .is_row = true};
}

}  // namespace

DataFile::DataFile(const std::filesystem::path& path, ColumnChoices choices,
                   const Unpacking& unpacking, bool may_be_empty)
    : choices_(std::move(choices)), file_(path, choices_, unpacking) {
  std::string start = file_.read_text(0, scanner_lookahead);
  refuse_other_formats(path, start);
  const size_t offset = start.starts_with(utf8_byte_order_mark) ? utf8_byte_order_mark.size() : 0;
  start.erase(0, offset);
  if (trim(start).empty() && file_.size_bytes() <= static_cast<int64_t>(scanner_lookahead)) {
    if (may_be_empty) return;
    throw InputError("{}: is empty", path.string());
  }

  const std::string extension = data_extension(path);
  const bool is_named_json =
      extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
  const bool is_named_csv = extension == ".csv" || extension == ".tsv";
  if (file_.is_parquet() || is_named_json || starts_like_json_rows(start)) {
    JsonRowScanner scanner;
    index_.emplace(file_, offset, std::ref(scanner));
    if (scanner.is_inside_array() && size() > 0) {
      throw InputError("{}: the file ends before its array does, so it may be incomplete",
                       where(size() - 1));
    }
  } else if (auto table = CsvTable::find(start, is_named_csv ? lines_above_header : 1, choices_);
             table && (is_named_csv || table->column_count() > 1)) {
    table_ = std::move(table);
    index_.emplace(file_, offset + table_->header_offset(),
                   std::bind_front(&CsvTable::scan, &*table_));
  } else if (is_named_csv) {
    const std::string_view text = trim_start(start);
    throw InputError("{}: needs a header with the columns {}, but it starts with: {}. {}",
                     path.string(), kinds_of_row,
                     printable(text.substr(0, text.find_first_of("\r\n"))), other_names_advice);
  } else if (!choices_.renamed.empty() && extension != ".txt" && extension != ".md") {
    throw InputError(
        "{}: has none of the columns that --columns names. If it is plain text, name it .txt",
        path.string());
  } else {
    is_plain_text_ = true;
    index_.emplace(file_, offset, scan_passage);
  }
  if (size() == 0 && !may_be_empty) throw InputError("{}: has no rows", path.string());
}

uint64_t DataFile::checksum() const {
  return index_->checksum() + (is_plain_text_ ? 1 : 0) + (table_ ? 2 : 0);
}

DataRow DataFile::row(int64_t index) const {
  const std::string bytes = index_->read(index);
  const Json object = table_ ? Json() : parse_json_row(bytes, index);
  try {
    return table_ ? read_data_row(table_->parse(bytes), choices_) : read_data_row(object, choices_);
  } catch (const InputError& error) {
    throw InputError("{}: {}", where(index), error.what());
  }
}

Json DataFile::parse_json_row(const std::string& bytes, int64_t index) const {
  try {
    return parse_json(bytes, "", DuplicateKeys::refuse);
  } catch (const InputError&) {
    // Fails again, with the row at its place in the file, for the fault's own line and column.
    const auto [line, column] = index_->position(index);
    return parse_json(std::string(line - 1, '\n') + std::string(column - 1, ' ') + bytes,
                      where(index), DuplicateKeys::refuse);
  }
}

std::string DataFile::passage(int64_t index) const {
  std::string text;
  char previous = '\0';
  for (const char byte : index_->read(index)) {
    if (byte != '\n' || previous != '\r') text += byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  return text;
}

std::string DataFile::where(int64_t index, int64_t lines_on) const {
  return file_.name_of_line(index_->position(index).line + lines_on);
}

}  // namespace shardlm
