#include "cli/chat/reply_printer.h"

#include <unistd.h>

#include "cli/console.h"
#include "launch/output.h"

namespace shardlm {

ReplyPrinter::ReplyPrinter()
    : is_terminal_(isatty(STDOUT_FILENO) != 0), is_colored_(is_output_colored()) {}

void ReplyPrinter::show_written(const ReplyPiece& piece) {
  if (!is_terminal_) print_output(tags_.show(piece));
}

void ReplyPrinter::show_split(const ReplyPiece& piece) {
  if (!is_terminal_) return;
  const bool thinks = piece.kind == ReplyPiece::Kind::reasoning;
  if (thinks && is_thinking_ != true) {
    print_output((is_thinking_ ? "\n\n" : "") + dimmed("Thinking...") + '\n');
  } else if (!thinks && is_thinking_ == true) {
    print_output('\n' + dimmed("...done thinking.") + "\n\n");
  }
  is_thinking_ = thinks;
  print_output(thinks ? dimmed(inert_text(piece.text)) : inert_text(piece.text));
}

void ReplyPrinter::end_line() const {
  if (!is_terminal_ || is_thinking_) print_output("\n");
}

// A piece at a time, so that no way of ending leaves the terminal dim.
std::string ReplyPrinter::dimmed(const std::string& text) const {
  return is_colored_ ? "\x1b[2m" + text + "\x1b[0m" : text;
}

}  // namespace shardlm
