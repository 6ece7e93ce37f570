#include "formats/data/data_file.h"

#include <algorithm>
#include <array>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "formats/data/json_rows.h"
#include "formats/files/characters.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

using namespace std::string_view_literals;

constexpr size_t passage_bytes = 4096;
// A spreadsheet may have a title and notes above its header.
constexpr int lines_above_header = 20;

void refuse_other_formats(const std::filesystem::path& path, std::string_view start) {
  struct Format {
    std::string_view magic;
    std::string_view advice;
  };
  constexpr std::string_view utf16 = "UTF-16 text; save it as UTF-8";
  constexpr std::string_view arrow = "an Arrow file; export it as Parquet or JSON Lines";
  constexpr std::string_view packed_twice = "packed twice; unpack it once";
  constexpr std::array formats{
      Format{"\xFF\xFE", utf16},
      Format{"\xFE\xFF", utf16},
      Format{"\x1F\x8B", packed_twice},
      Format{"\x28\xB5\x2F\xFD", packed_twice},
      Format{"PAR1\x15", packed_twice},
      Format{"BZh91AY&SY", "compressed with bzip2; unpack it first"},
      Format{"\xFD\x37zXZ", "compressed with xz; unpack it first"},
      Format{"PK\x03\x04", "a ZIP archive or an office file; unpack it, or save it as CSV or text"},
      Format{"ARROW1\0"sv, arrow},
      Format{"\xFF\xFF\xFF\xFF", arrow},
      Format{"%PDF-", "a PDF file; save its text as UTF-8"},
      Format{"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"},
  };
  for (const auto& [magic, advice] : formats) {
    if (start.starts_with(magic)) throw InputError("{}: is {}", path.string(), advice);
  }
  constexpr size_t tar_magic_offset = 257;
  if (start.find('\0') < tar_magic_offset && start.find("ustar") == tar_magic_offset) {
    throw InputError("{}: is a tar archive; unpack it, and name its folder", path.string());
  }
  if (start.substr(0, 256).find('\0') != std::string_view::npos) {
    throw InputError("{}: is binary or UTF-16; save it as JSON Lines, CSV or text, in UTF-8",
                     path.string());
  }
}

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
