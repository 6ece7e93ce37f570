// Reads one tool call, a byte at a time, from just after the marker that opens it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/reply_form.h"
#include "text/reply/reply_parser.h"

namespace shardlm {

// Adds the text to the last piece if it continues that one.
void add_piece(std::vector<ReplyPiece>& pieces, ReplyPiece::Kind kind, std::string_view text);

// As within a JSON string. The text need not be whole characters.
std::string escaped_for_json(std::string_view text);

// With the raw line ends and unknown escapes in its strings put right.
std::string repaired_json(std::string_view text);

const Tool* find_tool(std::span<const Tool> tools, std::string_view name);

class CallReader {
 public:
  virtual ~CallReader() = default;

  // Returns nothing while it wants more. At the call's end, or at the first byte that does not fit,
  // it returns the last bytes that were not its own, which may be none.
  virtual std::optional<std::string> read(char byte, std::vector<ReplyPiece>& pieces) = 0;

  // Adds what it held back of a call that is cut short. The arguments stay unfinished, so that
  // nobody takes them for whole.
  virtual void cut_short(std::vector<ReplyPiece>& pieces) = 0;

  // Whether it has added the call's name. If it never does, the text was no call.
  virtual bool started() const = 0;
  // Whether it has added all the arguments, though it may not have seen the call's end.
  virtual bool has_arguments() const = 0;
};

// The tools must outlive the reader.
std::unique_ptr<CallReader> make_json_call_reader(std::span<const Tool> tools, CallSyntax syntax);
std::unique_ptr<CallReader> make_named_call_reader(std::span<const Tool> tools);
// For a call whose tool has been named already.
std::unique_ptr<CallReader> make_arguments_reader(const Tool& tool);
std::unique_ptr<CallReader> make_python_call_reader(std::span<const Tool> tools);
std::unique_ptr<CallReader> make_gemma_call_reader(std::span<const Tool> tools);
std::unique_ptr<CallReader> make_xml_call_reader(std::span<const Tool> tools);

}  // namespace shardlm
