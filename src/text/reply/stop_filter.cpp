#include "text/reply/stop_filter.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace shardlm {

size_t StopFilter::Search::after(size_t length, char byte) const {
  while (length > 0 && pattern[length] != byte) {
    length = fallback[length];
  }
  return pattern[length] == byte ? length + 1 : 0;
}

StopFilter::StopFilter(std::vector<std::string> stop_strings) {
  for (std::string& pattern : stop_strings) {
    if (pattern.empty()) throw InputError("a stop string is empty; give it text or leave it out");
    // A match then starts on a character, so holding it back never cuts one in two.
    require_utf8(pattern, "a stop string");
    Search search{.pattern = std::move(pattern)};
    search.fallback.resize(search.pattern.size());
    for (size_t length = 2; length < search.pattern.size(); ++length) {
      search.fallback[length] =
          search.after(search.fallback[length - 1], search.pattern[length - 1]);
    }
    searches_.push_back(std::move(search));
  }
}

std::string StopFilter::push(std::string_view text) {
  if (stopped() || text.empty()) return {};
  size_t longest_start = 0;
  for (const char byte : text) {
    held_ += byte;
    longest_start = 0;
    size_t longest_whole = 0;
    for (Search& search : searches_) {
      search.matched = search.after(search.matched, byte);
      size_t& longest = search.matched == search.pattern.size() ? longest_whole : longest_start;
      longest = std::max(longest, search.matched);
    }
    if (longest_whole > 0) {
      found_ = held_.substr(held_.size() - longest_whole);
      held_.resize(held_.size() - longest_whole);
      return finish();
    }
  }
  std::string safe = held_.substr(0, held_.size() - longest_start);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopFilter::finish() {
  for (Search& search : searches_)
    search.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace shardlm
