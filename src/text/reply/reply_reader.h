// What a ReplyParser does, for each way in which models lay a reply out.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/reply/reply_parser.h"

namespace shardlm {

// Its functions are ReplyParser's.
class ReplyReader {
 public:
  virtual ~ReplyReader() = default;

  virtual std::vector<ReplyPiece> push(std::string_view text) = 0;
  virtual std::vector<ReplyPiece> finish(ReplyEnd end) = 0;
  virtual size_t undecided_bytes() const = 0;
  virtual bool done() const = 0;
  virtual ThoughtState thought_state() const = 0;
};

std::unique_ptr<ReplyReader> make_harmony_reader(const ReplyForm& form);

}  // namespace shardlm
