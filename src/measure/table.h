// Rows of text as aligned columns, or as CSV.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardlm {

// The first row is the header.
using Table = std::vector<std::vector<std::string>>;

// Right-aligned.
std::string format_table(const Table& table);

// A cell that a spreadsheet would take for a formula gets an apostrophe in front.
std::string format_csv(const Table& table);

// "134.5 million", or all the digits of less than one.
std::string format_count(int64_t count);

// To three decimals, for reports.
double in_mebibytes(int64_t bytes);

}  // namespace shardlm
