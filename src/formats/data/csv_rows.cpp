#include "formats/data/csv_rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "formats/data/json_rows.h"
#include "formats/data/row.h"
#include "formats/files/characters.h"

namespace shardlm {
namespace {

struct Record {
  std::vector<std::string> cells;
  // With the line end.
  size_t size = 0;
  std::string_view fault;
};

// Reads on from an opening quote to just after the closing one.
void read_quoted(std::string_view text, Record& record) {
  std::string& cell = record.cells.back();
  for (size_t& index = ++record.size; index < text.size(); ++index) {
    if (text[index] == '"') {
      ++index;
      if (!text.substr(index).starts_with('"')) return;
    }
    if (!text.substr(index).starts_with("\r\n")) cell += text[index];
  }
  record.fault = "a quote is never closed";
}

Record read_record(std::string_view text, const CsvDialect& dialect) {
  Record record;
  const auto ends_cell = [&](char character) {
    return character == '\n' || character == '\r' || character == dialect.delimiter;
  };
  for (size_t& index = record.size;;) {
    record.cells.emplace_back();
    if (dialect.is_spaced) index = std::min(text.find_first_not_of(' ', index), text.size());
    const bool is_quoted = text.substr(index).starts_with('"');
    if (is_quoted) read_quoted(text, record);

    const std::string_view rest = text.substr(index);
    const std::string_view bare(rest.begin(), std::ranges::find_if(rest, ends_cell));
    index += bare.size();
    if (!is_quoted) {
      record.cells.back() = bare;
    } else if (!trim(bare).empty()) {
      record.fault = "text follows a closing quote";
    }
    if (index == text.size()) return record;
    const char ending = text[index++];
    if (ending != dialect.delimiter) return record;
  }
}

bool is_blank(std::string_view cell) {
  return trim(cell).empty();
}

// As pandas writes a list of dicts.
bool is_python_messages(std::string_view cell) {
  const auto has = [&](std::string_view key) { return cell.find(key) != std::string_view::npos; };
  return trim_start(cell).starts_with("[{'") && has("'role':") && has("'content':");
}

bool is_completion(std::string_view name) {
  return name == "completion" || name == "chosen" || name == "rejected";
}

Json value_of(const std::string& name, std::string cell) {
  const bool may_be_messages = name == "prompt" || is_completion(name);
  if (may_be_messages && is_python_messages(cell)) {
    throw InputError(
        "\"{}\" is a list of messages in Python's notation, not JSON. Write the column with "
        "json.dumps, or save the rows as JSON Lines",
        name);
  }
  if (may_be_messages && cell.starts_with('[') && starts_like_json_rows(cell)) {
    // A completion may just as well be some other JSON, which is then the text to learn.
    const bool has_roles = cell.find("\"role\"") != std::string::npos;
    if (has_roles && Json::accept(cell)) {
      Json list = parse_json(cell, name);
      if (list.front().contains("role") && list.front().contains("content")) return list;
    }
  }
  return cell;
}

}  // namespace

std::optional<CsvTable> CsvTable::find(std::string_view start, int lines,
                                       const ColumnChoices& choices) {
  for (std::string_view rest = trim_start(start); lines > 0 && !rest.empty(); --lines) {
    CsvTable table;
    // The line may begin with a tab, after an index column's empty name.
    table.header_offset_ = start.find_last_of("\r\n", start.size() - rest.size()) + 1;
    for (const char delimiter : {',', ';', '\t', '|'}) {
      const std::vector<std::string> cells =
          read_record(start.substr(table.header_offset_), {.delimiter = delimiter}).cells;
      const auto is_spaced = [](const std::string& cell) { return cell.starts_with(' '); };
      table.dialect_ = {.is_spaced = std::ranges::any_of(cells, is_spaced)};
      if (cells.size() > 1) table.dialect_.delimiter = delimiter;
      table.names_ = read_record(start.substr(table.header_offset_), table.dialect_).cells;
      std::ranges::transform(table.names_, table.names_.begin(), column_name);
      table.read_as_.clear();
      for (const std::string& name : table.names_)
        table.read_as_.emplace_back(choices.read_as(name));
      if (names_a_kind_of_row(table.read_as_)) return table;
    }
    rest = trim_start(rest.substr(std::min(rest.find_first_of("\r\n"), rest.size())));
  }
  return std::nullopt;
}

ScannedSpan CsvTable::scan(std::string_view rest) const {
  const Record record = read_record(rest, dialect_);
  const bool is_header = std::ranges::equal(record.cells, names_, {}, column_name);
  const bool is_empty = std::ranges::all_of(record.cells, is_blank);
  return {.size = record.size, .is_row = !is_header && !is_empty};
}

Json CsvTable::parse(std::string_view row) const {
  Record record = read_record(row, dialect_);
  constexpr std::string_view remedy = "Put the whole cell in quotes, and double each quote in it";
  if (!record.fault.empty()) throw InputError("{}. {}", record.fault, remedy);

  Json object = Json::object();
  for (size_t column = 0; column < record.cells.size(); ++column) {
    std::string& cell = record.cells[column];
    if (column >= names_.size() && !is_blank(cell)) {
      throw InputError("this row has {} cells, but the header has {}. {}", record.cells.size(),
                       names_.size(), remedy);
    }
    if (column >= names_.size()) continue;
    const std::string& name = names_[column];
    const std::string& ours = read_as_[column];
    // An empty reply is still a reply.
    if (is_blank(cell) && !is_completion(ours) && ours != "output") continue;
    if (object.contains(name) && has_meaning(ours)) {
      throw InputError("two columns are named \"{}\"; rename one", name);
    }
    object[name] = value_of(ours, std::move(cell));
  }
  return object;
}

}  // namespace shardlm
