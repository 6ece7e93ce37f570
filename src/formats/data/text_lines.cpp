#include "formats/data/text_lines.h"

#include <algorithm>

namespace shardlm {

std::optional<TextLine> TextLines::next() {
  constexpr size_t read_bytes = size_t{64} * 1024;
  if (offset_ >= text_->size_bytes()) return std::nullopt;
  TextLine line{.number = ++number_};
  while (!line.has_ending && offset_ < text_->size_bytes()) {
    if (place_ == window_.size()) {
      window_ = text_->read_text(offset_, read_bytes);
      place_ = 0;
    }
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
