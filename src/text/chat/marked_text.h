// Labelled marks that ride through a chat template inside its text, to show where things end up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

struct Mark {
  int64_t label = 0;
  // In the text without its marks.
  size_t offset = 0;
};

struct MarkedText {
  std::string text;
  std::vector<Mark> marks;

  // The last with that label, or null.
  const Mark* find(int64_t label) const;
};

class Marker {
 public:
  // Its marks cannot be mistaken for anything in `text`.
  explicit Marker(std::string_view text);

  std::string mark(int64_t label) const;
  MarkedText take_marks(std::string_view text) const;

 private:
  std::string delimiter_;
};

}  // namespace shardlm
