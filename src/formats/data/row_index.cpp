#include "formats/data/row_index.h"

#include <algorithm>
#include <span>

#include "base/checksum.h"
#include "base/error.h"

namespace shardlm {
namespace {

constexpr size_t window_bytes = mebibyte;

uint64_t checksum_of_span(std::string_view bytes) {
  return checksum_of(std::as_bytes(std::span(bytes)));
}

}  // namespace

RowIndex::RowIndex(const DataText& file, int64_t offset, const Scanner& scan) : file_(file) {
  std::string window;
  std::string_view rest;
  size_t needed = scanner_lookahead;
  while (offset < file.size_bytes()) {
    const auto reaches_end = [&] { return offset + std::ssize(rest) == file.size_bytes(); };
    if (rest.size() < needed && !reaches_end()) {
      window = file.read_text(offset, std::max(needed, window_bytes));
      rest = window;
    }
    ScannedSpan span;
    try {
      span = scan(rest);
      if (span.size > max_row_bytes) {
        throw InputError(
            "this row is longer than 16 MiB, the limit. Split it, or close any quote or bracket "
            "that it leaves open");
      }
    } catch (const InputError& error) {
      throw InputError("{}: {}", file.name_of_line(position_of(offset).line), error.what());
    }
    invariant(span.size > 0, "a scanner moves on");
    if (span.size == rest.size() && !reaches_end()) {
      needed = std::min<size_t>(4 * rest.size(), max_row_bytes + 1);
      continue;
    }
    const uint64_t checksum = checksum_of_span(rest.substr(0, span.size));
    checksum_ = checksum_of(std::as_bytes(std::span(&checksum, 1)), checksum_);
    if (span.is_row) {
      rows_.push_back({.offset = offset,
                       .size = static_cast<uint32_t>(span.size),
                       .checksum = static_cast<uint32_t>(checksum)});
    }
    offset += static_cast<int64_t>(span.size);
    rest.remove_prefix(span.size);
    needed = scanner_lookahead;
  }
}

std::string RowIndex::read(int64_t row) const {
  const Entry& entry = rows_.at(row);
  std::string bytes = file_.read_text(entry.offset, entry.size);
  if (static_cast<uint32_t>(checksum_of_span(bytes)) != entry.checksum) {
    throw InputError("{}: has changed since it was opened. Put it back as it was, or start again",
                     file_.path().string());
  }
  return bytes;
}

TextPosition RowIndex::position_of(int64_t offset) const {
  TextPosition position;
  char previous = '\0';
  for (int64_t start = 0; start < offset; start += window_bytes) {
    const size_t count = std::min<size_t>(window_bytes, offset - start);
    for (const char byte : file_.read_text(start, count)) {
      if (byte == '\r' || byte == '\n') {
        if (byte == '\r' || previous != '\r') ++position.line;
        position.column = 1;
      } else if ((static_cast<unsigned char>(byte) & 0xC0U) != 0x80U) {
        ++position.column;
      }
      previous = byte;
    }
  }
  return position;
}

}  // namespace shardlm
