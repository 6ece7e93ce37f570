#include "measure/table.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "base/integers.h"

namespace shardlm {
namespace {

template <class FormatCell>
std::string format_rows(const Table& table, std::string_view separator,
                        const FormatCell& format_cell) {
  std::string text;
  for (const auto& row : table) {
    for (size_t column = 0; column < row.size(); ++column) {
      text += format_cell(row[column], column);
      text += column + 1 < row.size() ? separator : "\n";
    }
  }
  return text;
}

std::string csv_cell(std::string cell, size_t /*column*/) {
  if (cell.find_first_of("=+-@\t\r") == 0) cell.insert(cell.begin(), '\'');
  if (cell.find_first_of(",\"\r\n") == std::string::npos) return cell;
  std::string quoted = "\"";
  for (const char character : cell) {
    quoted.append(character == '"' ? 2 : 1, character);
  }
  return quoted + '"';
}

}  // namespace

std::string format_table(const Table& table) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t column = 0; column < row.size(); ++column) {
      widths.at(column) = std::max(widths.at(column), row[column].size());
    }
  }
  return format_rows(table, "  ", [&](const std::string& cell, size_t column) {
    return fmt::format("{:>{}}", cell, widths[column]);
  });
}

std::string format_csv(const Table& table) {
  return format_rows(table, ",", csv_cell);
}

std::string format_count(int64_t count) {
  if (count < 1'000'000) return std::to_string(count);
  return fmt::format("{:.1f} million", static_cast<double>(count) / 1e6);
}

double in_mebibytes(int64_t bytes) {
  return std::round(1000 * static_cast<double>(bytes) / mebibyte) / 1000;
}

}  // namespace shardlm
