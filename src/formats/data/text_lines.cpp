#include "formats/data/text_lines.h"

#include <algorithm>
#include <span>

#include "base/checksum.h"
#include "base/error.h"

namespace shardlm {

void TextLines::read_window() {
  constexpr size_t read_bytes = size_t{64} * 1024;
  window_ = text_->read_text(offset_, read_bytes);
  place_ = 0;
  const uint64_t checksum = checksum_of(std::as_bytes(std::span(window_)));
  const size_t index = offset_ / read_bytes;
  if (index == checksums_->size()) checksums_->push_back(checksum);
  if (checksums_->at(index) != checksum) {
    throw InputError("{}: changed while it was being read. Put it back as it was",
                     text_->path().string());
  }
}

std::optional<TextLine> TextLines::next() {
  if (offset_ >= text_->size_bytes()) return std::nullopt;
  TextLine line{.number = ++number_};
  while (!line.has_ending && offset_ < text_->size_bytes()) {
    if (place_ == window_.size()) read_window();
    const size_t end = std::min(window_.find(ending_, place_), window_.size());
    const size_t room = max_line_bytes_ - line.text.size();
    line.is_too_long = line.is_too_long || end - place_ > room;
    line.text.append(window_, place_, std::min(end - place_, room));
    line.has_ending = end < window_.size();
    const size_t taken = end - place_ + (line.has_ending ? 1 : 0);
    place_ += taken;
    offset_ += static_cast<int64_t>(taken);
  }
  return line;
}

}  // namespace shardlm
