// Cuts a stream of text at the first stop string, without letting a byte of that string through.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

// The first stop string is the one that ends first, and of those the longest, so the result does
// not depend on how the stream is cut into pieces.
class StopFilter {
 public:
  // Throws InputError for a stop string that is empty or is not UTF-8.
  explicit StopFilter(std::vector<std::string> stop_strings);

  // Returns the text that can no longer be part of a stop string.
  std::string push(std::string_view text);

  // Returns what was held back as the possible start of a stop string, and starts afresh.
  std::string finish();

  bool has_strings() const { return !searches_.empty(); }
  bool stopped() const { return found_.has_value(); }
  const std::optional<std::string>& found() const { return found_; }

 private:
  // A Knuth-Morris-Pratt search for one string.
  struct Search {
    std::string pattern;
    std::vector<size_t> fallback;  // for each length matched, the next shorter one that holds
    size_t matched = 0;

    size_t after(size_t length, char byte) const;
  };

  std::vector<Search> searches_;
  std::string held_;
  std::optional<std::string> found_;
};

}  // namespace shardlm
