// Splits a reply's text into reasoning, content and tool calls as it arrives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/reply_form.h"

namespace shardlm {

struct ReplyPiece {
  enum class Kind : uint8_t {
    reasoning,
    content,
    call,       // starts a call; the text is the tool's whole name
    arguments,  // more of the JSON object of the latest call
  };

  Kind kind = Kind::content;
  // Never empty, and valid UTF-8.
  std::string text;

  bool operator==(const ReplyPiece&) const = default;
};

// Whether the model ended its reply, or a limit did.
enum class ReplyEnd : uint8_t { chosen, cut_off };

enum class ThoughtState : uint8_t {
  outside,
  inside,
  undecided,  // inside, but in what may be a marker or a call
};

class ReplyReader;

// Joined by kind, the pieces do not depend on how the text was cut. Text that is not the start of a
// call to one of the form's tools is content. No text makes it throw. Of the form's prefill, only
// calls are among the pieces, since a part of one would be of no use.
class ReplyParser {
 public:
  explicit ReplyParser(const ReplyForm& form);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Takes whole characters, from a ReplyText that shows the markers.
  std::vector<ReplyPiece> push(std::string_view text);

  // Returns what was held back. Call it once, after the last text. Calls at the end of a thought
  // that was never closed count as calls, unless the reply was cut off there.
  std::vector<ReplyPiece> finish(ReplyEnd end = ReplyEnd::chosen);

  // How many of the last bytes may yet turn out to be content.
  size_t undecided_bytes() const;

  // Whether the only call that the form allows has ended. Any more text is dropped.
  bool done() const;

  ThoughtState thought_state() const;

 private:
  std::unique_ptr<ReplyReader> reader_;
};

}  // namespace shardlm
