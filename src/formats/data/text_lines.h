// Reads a text line by line, in the memory of one line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/data/data_text.h"

namespace shardlm {

struct TextLine {
  // From 1.
  int64_t number = 0;
  // Without its ending. Of one that is too long, only the start.
  std::string text;
  bool is_too_long = false;
  bool has_ending = false;
};

// A copy goes on by itself, from the same place.
class TextLines {
 public:
  // `text` must outlive it.
  TextLines(const DataText& text, size_t max_line_bytes, char ending = '\n')
      : text_(&text), max_line_bytes_(max_line_bytes), ending_(ending) {}

  // Throws InputError if the text is no longer what a copy of this read there.
  std::optional<TextLine> next();

  // Where the next line starts.
  int64_t offset() const { return offset_; }

 private:
  void read_window();

  const DataText* text_;
  size_t max_line_bytes_;
  char ending_;
  int64_t offset_ = 0;
  int64_t number_ = 0;
  std::string window_;
  // Where `offset_` is in that.
  size_t place_ = 0;
  // Of each window that any copy has read.
  std::shared_ptr<std::vector<uint64_t>> checksums_ = std::make_shared<std::vector<uint64_t>>();
};

}  // namespace shardlm
