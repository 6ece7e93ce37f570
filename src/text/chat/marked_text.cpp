#include "text/chat/marked_text.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace shardlm {

const Mark* MarkedText::find(int64_t label) const {
  const auto found = std::ranges::find(marks.rbegin(), marks.rend(), label, &Mark::label);
  return found == marks.rend() ? nullptr : &*found;
}

// Unicode keeps U+FDD0 to U+FDEF for a program's own use.
Marker::Marker(std::string_view text) : delimiter_("\xEF\xB7\x90") {
  while (text.find(delimiter_) != std::string_view::npos) {
    if (delimiter_.back() == '\xAF') {
      throw InputError("the messages hold every noncharacter from U+FDD0 to U+FDEF; remove one");
    }
    ++delimiter_.back();
  }
}

std::string Marker::mark(int64_t label) const {
  return fmt::format("{0}{1}{0}", delimiter_, label);
}

MarkedText Marker::take_marks(std::string_view text) const {
  MarkedText marked;
  for (bool is_label = false; !text.empty(); is_label = !is_label) {
    const std::string_view piece = text.substr(0, text.find(delimiter_));
    if (is_label) {
      Mark& mark = marked.marks.emplace_back(Mark{.offset = marked.text.size()});
      std::from_chars(piece.begin(), piece.end(), mark.label);
    } else {
      marked.text += piece;
    }
    text.remove_prefix(std::min(piece.size() + delimiter_.size(), text.size()));
  }
  return marked;
}

}  // namespace shardlm
